"""Pictures of the cut, of the features, and of what the papers' learners make of an image."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import ndimage
from torch import Tensor

from torchmil.annotator.drawing import shorten
from torchmil.annotator.estimator import Annotator
from torchmil.core.bags import Bags, bag_mean
from torchmil.core.devices import to_numpy
from torchmil.core.errors import InputError, check_count, listing, reraise
from torchmil.core.layouts import RegionMap, enlarge
from torchmil.core.style import Color, term_color
from torchmil.extraction.extractor import Extractor
from torchmil.extraction.features.region_features import Features
from torchmil.extraction.segmentation.base import Segmenter
from torchmil.extraction.segmentation.ncut import NCut
from torchmil.extraction.stages import Stages
from torchmil.functional import haar_dwt
from torchmil.inputs.opening import InputsLike, as_inputs
from torchmil.io.images.reading import ImageLike
from torchmil.kernels.color import rgb_to_luv
from torchmil.learners.citation_knn import CitationKNN
from torchmil.learners.common.base import Learner
from torchmil.learners.ebmil import EBMIL
from torchmil.learners.gpmil import GPMIL
from torchmil.plot.sheet import Sheet, name_panel, one_image, outlined, show, show_values, spotlit

L = TypeVar("L", bound=Learner)

# Images, as a model's stages see them.


class _Seen(NamedTuple):
    """One image at the working size: ``(h, w, 3)`` pixels, ``(h, w)`` regions, and its bag."""

    name: str
    pixels: np.ndarray
    regions: np.ndarray
    bag: Bags

    @property
    def aspect(self) -> float:
        return self.pixels.shape[0] / self.pixels.shape[1]

    @property
    def batch(self) -> Tensor:
        return torch.from_numpy(self.pixels).permute(2, 0, 1)[None].contiguous()


def _extractor(model: object, segmenter: Segmenter | None = None, features: Features = "size") -> Extractor:
    if not isinstance(model, Annotator):
        extractor = Stages(segmenter, features).build()
        extractor.adapt_to_images()
        return extractor
    model.check_fitted()
    if model.extractor_ is None or model.extractor_.tiling is not None:
        raise InputError("this picture shows regions, so it needs a model that was fitted on images")
    return model.extractor_


def _cutter(model: Annotator | Segmenter | None) -> Extractor:
    if not isinstance(model, Annotator | Segmenter | None):
        raise InputError(
            f"`model` must be a fitted Annotator, or a segmenter such as NCut(); got {model!r:.60}"
        )
    return _extractor(model, model if isinstance(model, Segmenter) else None)


def _see_one(extractor: Extractor, image: ImageLike) -> _Seen:
    return _see(extractor, one_image(image))[0]


def _see(extractor: Extractor, images: InputsLike) -> list[_Seen]:
    inputs = as_inputs(images).through(extractor, False)
    seen = []
    for batch in inputs.read(range(len(inputs)), reraise):
        for row, (position, view) in enumerate(zip(batch.positions, batch.views)):
            if view.picture is None or not isinstance(view.layout, RegionMap):
                raise InputError(f"{inputs.where}: this picture needs images")
            pixels = view.picture.pixels().permute(1, 2, 0).numpy()
            seen.append(
                _Seen(inputs.names[position], pixels, view.layout.ids.numpy(), batch.bags[row : row + 1])
            )
    return seen


def _member(model: Annotator | Learner, kind: type[L]) -> L:
    """The model's learner of that kind, which may be a member of an ensemble."""
    if isinstance(model, Annotator):
        model.check_fitted()
    learner = model.learner_ if isinstance(model, Annotator) else model
    for each in (learner, *getattr(learner, "members_", ())):
        if isinstance(each, kind) and each.__sklearn_is_fitted__():
            return each
    raise InputError(
        f"this picture needs a fitted {kind.__name__}, and the model has {type(learner).__name__}"
    )


def _column(learner: Learner, term: str) -> int:
    if term not in learner.terms_:
        raise InputError(f"the model has not learned {term!r}; it knows {listing(learner.terms_)}")
    return list(learner.terms_).index(term)


# The cut and the features.


def cut(
    image: ImageLike,
    regions: int | Sequence[int] = (4, 7, 10, 16),
    *,
    model: Annotator | Segmenter | None = None,
    ax: Axes | None = None,
) -> Figure:
    """The image cut into each of several numbers of regions.

    Args:
        model: a segmenter, or a fitted `Annotator` whose cut to use. By default, a new model's.
    """
    regions = [regions] if isinstance(regions, int) else regions
    if not isinstance(regions, Sequence) or not regions:
        raise InputError(f"`regions` must be some numbers, and a model goes in `model`; got {regions!r:.60}")
    extractor = _cutter(model)
    if not isinstance(extractor.segmenter, Segmenter):
        raise InputError("this picture needs one of torchmil's segmenters")
    seen = _see_one(extractor, image)
    sheet = Sheet(f"Regions by {type(extractor.segmenter).__name__}", 1, len(regions), seen.aspect, ax)
    images, cells = _for_the_cut(extractor, seen)
    for panel, count in zip(sheet.flat, regions):
        labels = extractor.segmenter.with_settings(regions=count)(images, cells)[0].cpu().numpy()
        found = int(labels.max()) + 1
        show(
            panel,
            outlined(seen.pixels, labels, {i: term_color(i) for i in range(found)}),
            f"{found} regions",
        )
    return sheet.finish({f"region {i}": term_color(i) for i in range(3)} | {"and so on": None})


@torch.no_grad()
def _for_the_cut(extractor: Extractor, seen: _Seen) -> tuple[Tensor, Tensor | None]:
    images = seen.batch.to(extractor.device)
    maps = extractor.features.network_maps(images) if extractor.shares_networks else {}
    return images, next(iter(maps.values()), None)


def eigenvectors(
    image: ImageLike, count: int = 3, *, model: Annotator | NCut | None = None, ax: Axes | None = None
) -> Figure:
    """The image, and the leading eigenvectors of its graph but the first, which is constant.

    ``model`` is as in `cut`.
    """
    check_count("count", count)
    extractor = _cutter(model)
    if not isinstance(extractor.segmenter, NCut) or extractor.segmenter.nodes != "superpixels":
        raise InputError("this picture needs an NCut on superpixels")
    seen = _see_one(extractor, image)
    images, cells = _for_the_cut(extractor, seen)
    values, vectors = extractor.segmenter.eigenvectors(images, count + 1, cells)
    sheet = Sheet("The eigenvectors that Normalized Cut divides", 1, count + 1, seen.aspect, ax)
    show(sheet.flat[0], seen.pixels, "the image")
    for i in range(1, values.shape[1]):
        vector = enlarge(vectors[0, i], *seen.regions.shape)
        title = f"vector {i + 1}, eigenvalue {values[0, i]:.4f}"
        show_values(sheet.flat[i], to_numpy(vector / vector.abs().max()), title, signed=True)
    return sheet.finish({"a cut runs where the value jumps": None})


def haar_bands(
    image: ImageLike, region: int = 0, *, model: Annotator | Segmenter | None = None, ax: Axes | None = None
) -> Figure:
    """One region, and the four Haar bands of its lightness.

    ``model`` is as in `cut`.
    """
    seen = _see_one(_cutter(model), image)
    inside = seen.regions == region
    if not inside.any():
        raise InputError(f"the image has the regions 0 to {seen.regions.max()}, and not {region}")
    bands = to_numpy(haar_dwt(rgb_to_luv(seen.batch)[:, :1])[0, 0])
    box = ndimage.find_objects(inside[::2, ::2].astype(int))[0]
    sheet = Sheet(f"The Haar bands of region {region}", 1, 5, seen.aspect, ax)
    show(sheet.flat[0], spotlit(seen.pixels, inside, term_color(0)), "the image")
    names = "LL: the mean", "LH: horizontal edges", "HL: vertical edges", "HH: diagonal detail"
    for i, (name, band) in enumerate(zip(names, bands)):
        values = np.where(inside[::2, ::2], band, np.nan)[box]
        title = f"{name}\nroot mean square {np.sqrt(np.nanmean(values**2)):.1f}"
        show_values(sheet.flat[i + 1], values, title, signed=i > 0)
    return sheet.finish({f"region {region}": term_color(0)})


# The learners.


def neighbours(
    model: Annotator | Learner,
    image: ImageLike,
    training_images: InputsLike,
    *,
    count: int = 3,
    segmenter: Segmenter | None = None,
    features: Features = "classic",
    ax: Axes | None = None,
) -> Figure:
    """An image's nearest references and citers under `CitationKNN`, with the regions that matched.

    Each of the image's three largest regions has a colour, and so has its nearest region in each neighbour.

    Args:
        training_images: in any order. The model does not keep their pixels.
        count: how many references and citers to show.
        segmenter, features: for a learner without an `Annotator`, how its bags were made.
    """
    check_count("count", count)
    learner = _member(model, CitationKNN)
    extractor = _extractor(model, segmenter, features)
    seen = _see_one(extractor, image)
    training = _see(extractor, training_images)
    own = _scaled(learner, seen.bag)[:3]
    distances, references, citers = learner.neighbours(seen.bag)
    candidates = learner.describe(_without_areas(Bags.cat([each.bag for each in training])))
    means = bag_mean(learner.instances_, learner.sizes_)
    sheet = Sheet("Citation-kNN: who votes on this image", 2, count + 1, seen.aspect, ax)
    colours = {region: term_color(region) for region in range(len(own))}
    show(sheet.panels[0][0], outlined(seen.pixels, seen.regions, colours), "the image")
    for row, role, voters in zip(sheet.panels, ("reference", "citer"), (references, citers)):
        for panel, voter in zip(row[1:], voters):
            gap, position = (candidates - means[voter]).norm(dim=1).min(0)
            if gap > 0.25 * means.std(0).norm():
                raise InputError("`training_images` lacks some of the images that the model was fitted on")
            other = training[int(position)]
            matches = torch.cdist(own, _scaled(learner, other.bag)).argmin(1).tolist()
            matched = {match: colours[i] for i, match in reversed(list(enumerate(matches)))}
            terms = [learner.terms_[t] for t in learner.learned_[learner.labels_[voter] == 1].tolist()]
            title = f"{role} at {distances[voter]:.2f}\n{', '.join(terms) or 'no term'}"
            show(panel, outlined(other.pixels, other.regions, matched), title)
    if not citers:
        sheet.panels[1][1].text(0.5, 0.5, "no training image\ncites it", ha="center", va="center")
    return sheet.finish({f"region {region} and its match": colour for region, colour in colours.items()})


def _without_areas(bags: Bags) -> Bags:
    return Bags.from_packed(bags.instances, bags.host_sizes)


def _scaled(learner: Learner, bag: Bags) -> Tensor:
    return learner.describe(bag.singles())


def uncertainty(
    model: Annotator | Learner,
    image: ImageLike,
    term: str | None = None,
    *,
    segmenter: Segmenter | None = None,
    features: Features = "classic",
    ax: Axes | None = None,
) -> Figure:
    """The mean and the standard deviation of `GPMIL`'s latent function over an image's regions.

    The default learner has a `GPMIL` too. ``term`` is by default the likeliest. The other arguments are as
    in `neighbours`.
    """
    learner = _member(model, GPMIL)
    seen = _see_one(_extractor(model, segmenter, features), image)
    mean, deviation = map(to_numpy, learner.instance_posterior(seen.bag))
    column = int(mean.max(0).argmax()) if term is None else _column(learner, term)
    name = shorten(learner.terms_[column])
    sheet = Sheet(f"GPMIL: where is {name}, and how sure is that?", 1, 3, seen.aspect, ax)
    best = int(mean[:, column].argmax())
    show(sheet.flat[0], outlined(seen.pixels, seen.regions, {best: term_color(0)}), "the image")
    show_values(sheet.flat[1], mean[seen.regions, column], f"mean: red speaks for {name}", signed=True)
    show_values(sheet.flat[2], deviation[seen.regions, column], "standard deviation", signed=False)
    return sheet.finish({"the region with the highest mean": term_color(0)})


def prototypes(
    model: Annotator | Learner,
    term: str,
    training_images: InputsLike,
    *,
    count: int = 3,
    segmenter: Segmenter | None = None,
    features: Features = "classic",
    ax: Axes | None = None,
) -> Figure:
    """The weightiest positive and opposite prototypes of `EBMIL` for a term, and the sources that it chose.

    An opposite prototype is a cluster's centre, and is shown by the region nearest to it. The other arguments
    are as in `neighbours`.
    """
    check_count("count", count)
    learner = _member(model, EBMIL)
    _column(learner, term)
    training = _see(_extractor(model, segmenter, features), training_images)
    chosen = learner.nearest_instances(term, Bags.cat([each.bag for each in training]))
    regions = [(each, region) for each in training for region in range(len(each.bag.instances))]
    colours = {"positive": term_color(2), "opposite": term_color(3)}
    sheet = Sheet(
        f"EBMIL: what speaks for {shorten(term)}, and what against", 2, count + 1, training[0].aspect, ax
    )
    for (*panels, chart), (kind, colour) in zip(sheet.panels, colours.items()):
        of_kind = [(prototype, row) for prototype, row in chosen if prototype.kind == kind]
        for panel, (prototype, row) in zip(panels, of_kind):
            seen, region = regions[row]
            title = f"{kind}, weight {prototype.weight:+.2f}\nby {prototype.source}"
            show(panel, spotlit(seen.pixels, seen.regions == region, colour), title)
        if not of_kind:
            panels[0].text(0.5, 0.5, f"it chose no\n{kind} prototype", ha="center", va="center")
            continue
        _show_sources(chart, [(prototype.source, prototype.weight) for prototype, _ in of_kind], colour)
        name_panel(chart, f"the sources of the {len(of_kind)}\n{kind} prototypes, by weight")
    return sheet.finish({f"{kind} prototype": colour for kind, colour in colours.items()})


def _show_sources(panel: Axes, weights: list[tuple[str, float]], colour: Color) -> None:
    totals = defaultdict[str, float](float)
    for source, weight in weights:
        totals[source] += abs(weight)
    ranked = sorted(totals, key=totals.__getitem__, reverse=True)[:6]
    shares = [totals[source] / sum(totals.values()) for source in ranked]
    panel.barh(range(len(ranked)), shares, color=np.divide(colour, 255), alpha=0.4)
    for i, (source, share) in enumerate(zip(ranked, shares)):
        panel.text(0, i, f" {shorten(source)} {share:.0%}", va="center", fontsize=9, parse_math=False)
    panel.set_ylim(5.5, -0.5)
