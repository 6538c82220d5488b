"""Pictures of a model's masks."""

from pathlib import Path
from typing import Literal

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from torchmil.annotator.annotation import Annotation
from torchmil.annotator.drawing import shorten
from torchmil.annotator.estimator import Annotator
from torchmil.annotator.preparing import prepare_labelled
from torchmil.core.devices import to_numpy
from torchmil.core.errors import InputError, check_choice, check_count
from torchmil.core.layouts import enlarge
from torchmil.core.style import Color, term_color
from torchmil.inputs.base import LabelsLike
from torchmil.inputs.opening import InputsLike, as_inputs
from torchmil.io.files import PathLike
from torchmil.io.images.reading import ImageLike
from torchmil.io.outlines.folders import MaskFolder
from torchmil.plot.sheet import Sheet, one_image, outlined, show

_LARGEST_SIDE = 640


def _masked(annotation: Annotation, mask: np.ndarray | None = None) -> tuple[np.ndarray, dict[str, Color]]:
    """The image under its own mask or another, and the colours of the terms that it shows."""
    pixels = np.asarray(annotation.canvas(min(_LARGEST_SIDE, 2 * max(annotation.localizer.picture_shape)))[0])
    mask = annotation.localizer.full_mask if mask is None else mask
    labels = enlarge(torch.from_numpy(mask.astype(np.int64)), *pixels.shape[:2]).numpy()
    shown = {column: term for column, term in enumerate(annotation.scores) if (labels == column).any()}
    picture = outlined(pixels, labels, {column: term_color(column) for column in shown})
    return picture, {shorten(term): term_color(column) for column, term in shown.items()}


def _check_model(model: Annotator) -> None:
    if not isinstance(model, Annotator):
        raise InputError(f"this picture needs a fitted Annotator, got {type(model).__name__}")
    model.kind.require_terms("this picture")


def correction(
    before: Annotator,
    after: Annotator,
    image: ImageLike,
    truth: ArrayLike | PathLike | None = None,
    *,
    ax: Axes | None = None,
) -> Figure:
    """An image's masks from two models, as before and after ``fit_masks``, beside the truth.

    Args:
        truth: a GeoJSON file, or a PNG beside its ``mask_values.csv``; an array
            like `Annotation.mask`; or booleans, for a model of one term.
    """
    _check_model(before)
    _check_model(after)
    if before.terms_ != after.terms_:
        raise InputError("the two models must have the same terms")
    found = {"before": before.annotate(one_image(image))[0], "after": after.annotate(one_image(image))[0]}
    height, width = found["after"].localizer.picture_shape
    true = None if truth is None else _true_mask(truth, after.terms_, height, width)
    sheet = Sheet("Masks before and after the correction", 1, 2 + (true is not None), height / width, ax)
    keys: dict[str, Color] = {}
    for panel, (name, annotation) in zip(sheet.flat, found.items()):
        picture, shown = _masked(annotation)
        keys |= shown
        show(
            panel,
            picture,
            name if true is None else f"{name}: Dice {_dice(annotation.localizer.full_mask, true):.2f}",
        )
    if true is not None:
        picture, shown = _masked(found["after"], true)
        keys |= shown
        show(sheet.flat[2], picture, "the truth")
    return sheet.finish(keys or {"no term is outlined": None})


def _true_mask(truth: ArrayLike | PathLike, terms: list[str], height: int, width: int) -> np.ndarray:
    if isinstance(truth, str | Path):
        if not Path(truth).is_file():
            raise InputError(f"{truth}: there is no such file")
        drawn = MaskFolder(Path(truth).parent, None, terms).read(Path(truth))
        marks = drawn.draw((0, 0, width, height), (height, width), (width, height))
        return np.where(marks < len(terms), marks, -1)
    given = to_numpy(truth)
    if (
        given.ndim != 2
        or (given.dtype == bool and len(terms) > 1)
        or given.max() >= len(terms) + (given.dtype == bool)
    ):
        raise InputError(
            f"truth must be (height, width), with -1 for no term and a column below {len(terms)} for a term"
        )
    if abs(np.log(given.shape[0] * width / (given.shape[1] * height))) > 0.05:
        raise InputError(
            f"truth has the shape {given.shape}, which does not fit an image of {(height, width)}"
        )
    labels = given.astype(int) - 1 if given.dtype == bool else given
    return enlarge(torch.from_numpy(labels.astype(np.int64)), height, width).numpy()


def _dice(found: np.ndarray, true: np.ndarray) -> float:
    marked = (found >= 0).sum() + (true >= 0).sum()
    return float(2 * ((found == true) & (true >= 0)).sum() / marked) if marked else 1.0


def results(
    model: Annotator,
    images: InputsLike,
    terms: LabelsLike | None = None,
    *,
    by: Literal["confidence", "error"] = "confidence",
    count: int = 8,
    ax: Axes | None = None,
) -> Figure:
    """A grid of images with their masks. Those with no call come first, whatever the order.

    Args:
        terms: the true ones, as in ``fit``.
        by: "confidence" puts the most confident term first, and "error" the one farthest from the truth.
        count: how many to show.
    """
    check_choice("by", by, ("confidence", "error"))
    check_count("count", count)
    _check_model(model)
    if by == "error" and terms is None:
        raise InputError("`by='error'` needs the true `terms`")
    inputs = as_inputs(images)
    if not len(inputs):
        raise InputError("there are no images to show")
    positions, truth = list(range(len(inputs))), np.full((len(inputs), len(model.terms_)), np.nan)
    if terms is not None:
        labelled = prepare_labelled(model, inputs, terms)[2]
        positions, truth = labelled.positions, labelled.labels.matrix_for(model.terms_)
    best: list[tuple[float, Annotation, np.ndarray]] = []
    for (_, annotation), row in zip(model.enumerate_annotations(inputs, positions), truth):
        confidences = np.array(list(annotation.scores.values()))
        key = np.nan_to_num(confidences if by == "confidence" else np.abs(confidences - row)).max()
        best.append((np.inf if annotation.unfamiliar else key, annotation, row))
        best = sorted(best, key=lambda each: -each[0])[:count]

    height, width = best[0][1].localizer.picture_shape
    title = "The most confident results" if by == "confidence" else "The largest errors"
    sheet = Sheet(title, -(-len(best) // 4), min(4, len(best)), height / width, ax)
    keys: dict[str, Color] = {}
    for panel, (_, annotation, row) in zip(sheet.flat, best):
        picture, shown = _masked(annotation)
        keys |= shown
        true = ", ".join(term for term, mark in zip(model.terms_, row) if mark == 1) or "no term"
        known = "" if terms is None else f"\ntrue: {true}"
        show(panel, picture, f"{Path(annotation.name).name}: {_verdict(annotation)}{known}")
    return sheet.finish(keys or {"no term is outlined": None})


def _verdict(annotation: Annotation) -> str:
    if annotation.unfamiliar:
        return "no call"
    return ", ".join(f"{term} {annotation.scores[term]:.2f}" for term in annotation.terms) or "no term"
