"""Each picture of `torchmil.plot` shows what it says."""

import copy

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from samples import quick, section

from torchmil import EBMIL, Annotator, CitationKNN, Ensemble, InputError, NCut, plot
from torchmil.core.style import term_color
from torchmil.functional import average_hausdorff

TERM = "_tumour $\\frac$"  # neither hidden from a legend, nor mathematics
IMAGES = [section(i, 0.25 * (i % 2))[0] for i in range(12)]
TERMS = [[], [TERM]] * 6
NEW, DISC = section(99, 0.25)


@pytest.fixture(scope="module")
def fitted(device):
    learner = Ensemble([CitationKNN(references=2), quick("GPMIL"), EBMIL(rounds=4)])
    return Annotator(NCut(3), "color_moments", learner, mask_steps=0, device=device).fit(IMAGES, TERMS)


def panels(figure):
    """Those that hold a picture, once the figure has shown that it can be drawn and has its words."""
    (sheet,) = figure.axes
    assert figure._repr_png_().startswith(b"\x89PNG") and sheet.get_title() and sheet.get_legend().get_texts()
    return [panel for panel in sheet.child_axes if panel.images]


def values(panel):
    return np.asarray(panel.images[0].get_array())


def test_the_cut_its_eigenvector_and_the_haar_bands_of_two_halves():
    image = np.full((64, 64, 3), 40, np.uint8)
    image[:, 24:] = 200
    image[::2, 24:] = 230
    assert [each.get_title() for each in panels(plot.cut(image, (1, 2)))] == ["1 regions", "2 regions"]
    vector = values(panels(plot.eigenvectors(image, 1))[1])
    assert (vector[:, :20] * vector[0, -1] < 0).all() and (vector[:, 28:] * vector[0, -1] > 0).all()
    _, _, across, down, _ = panels(plot.haar_bands(image, 0, model=NCut(2)))
    assert np.nanmedian(np.abs(values(across))) > 5 > 0.1 > np.nanmedian(np.abs(values(down)))


def test_the_references_are_the_nearest_training_images_in_whatever_order_those_come(fitted):
    knn = fitted.learner_.members_[0]
    bags = fitted.extractor_(
        torch.from_numpy(np.stack([NEW, *IMAGES])).permute(0, 3, 1, 2).to(knn.centre_.device)
    )[0]
    scaled = bags.with_instances(knn.describe(bags.singles()))
    distance, nearest = average_hausdorff(scaled[:1], scaled[1:])[0].min(0)
    first = panels(plot.neighbours(fitted, NEW, IMAGES[::-1]))[1]
    assert first.get_title() == f"reference at {distance:.2f}\n{TERM}"
    errors = [np.abs(values(first).astype(int) - image).mean() for image in IMAGES]
    assert np.argmin(errors) == int(nearest)
    with pytest.raises(InputError, match="lacks some of the images"):
        plot.neighbours(fitted, NEW, IMAGES[::2])


def test_the_gaussian_process_and_the_prototypes_point_to_the_lesion(fitted):
    gp = fitted.learner_.members_[1]
    for figure in (
        plot.uncertainty(fitted, NEW),
        plot.uncertainty(gp, NEW, TERM, segmenter=NCut(3), features="color_moments"),
    ):
        _, mean, deviation = map(values, panels(figure))
        assert mean[DISC].mean() > mean[~DISC].mean() and (deviation > 0).all()
    assert panels(plot.prototypes(fitted, TERM, IMAGES))[0].get_title().endswith("by color_moments")
    assert {each.term for each in fitted.exemplars_} == {TERM}
    with pytest.raises(InputError, match="has not learned 'cat'"):
        plot.prototypes(fitted, "cat", IMAGES)


def test_a_correction_is_scored_and_the_worst_error_comes_first(fitted):
    never = copy.deepcopy(fitted)
    never.thresholds_ = 1
    before, after, truth = panels(plot.correction(never, fitted, NEW, DISC))
    assert before.get_title() == "before: Dice 0.00" and float(after.get_title()[-4:]) > 0.8
    assert (values(truth) == term_color(0)).all(2).any()
    shown = panels(plot.results(fitted, IMAGES[:4], [[], [TERM], [], []], by="error", count=2))
    assert (
        len(shown) == 2
        and shown[0].get_title().startswith(f"3: {TERM}")
        and shown[0].get_title().endswith("true: no term")
    )


def test_a_picture_goes_into_the_users_own_axes(fitted):
    figure = Figure()
    left, right = figure.subplots(1, 2)
    assert plot.results(fitted, IMAGES[:2], ax=right) is figure
    assert (len(left.child_axes), len(right.child_axes)) == (0, 2)


@pytest.mark.parametrize(
    ("draw", "cause"),
    [
        (lambda model: plot.cut(NEW, model="model.safetensors"), "`model` must be"),
        (lambda model: plot.cut(NEW, model), "`regions` must be"),
        (lambda model: plot.uncertainty(model, "."), "is a folder"),
        (lambda model: plot.results(model.learner_, IMAGES), "needs a fitted Annotator"),
        (lambda model: plot.results(model, []), "no images"),
        (lambda model: plot.correction(model, model, NEW, DISC[:9]), "does not fit"),
        (lambda model: plot.neighbours(model.learner_, NEW, IMAGES[:1], features="size"), "columns"),
    ],
)
def test_a_mistake_is_named(fitted, draw, cause):
    with pytest.raises(InputError, match=cause):
        draw(fitted)


def test_a_notebook_shows_what_a_fitted_model_is_made_of(fitted):
    for model in (fitted, fitted.learner_):
        assert all(word in model._repr_mimebundle_()["text/html"] for word in ("EBMIL ", "%", TERM))


def test_the_colours_of_24_terms_can_be_told_apart():
    from skimage.color import deltaE_ciede2000, rgb2lab

    colours = rgb2lab(np.array([list(map(term_color, range(24)))]) / 255)[0]
    first, second = np.triu_indices(24, 1)
    assert deltaE_ciede2000(colours[first], colours[second]).min() > 15
