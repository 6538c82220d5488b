"""What the labels and pictures show before any training: the blanks, and whether there is a background."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.annotator.familiarity import is_glass
from torchmil.annotator.maps.blank import DARK, TINT, WHITE, blank_places, evenly_lit, is_stained
from torchmil.annotator.maps.examples import Case
from torchmil.annotator.maps.mask_model import MaskSettings, map_grid
from torchmil.core.layouts import RegionMap, enlarge
from torchmil.core.memory import read_ahead, spans
from torchmil.io.images.reading import Picture
from torchmil.io.labels.cells import term_key
from torchmil.kernels.cells import resample

_AT_ONCE = 32  # pictures
_SMALL = 96  # pixels along the shorter side, below which pictures are enlarged
_HEALTHY = r"(normal|healthy|negative|background|none|not?|ok|good|intact|clean)(\W.*|_.*)?|non\W?.+|0"
_LEAST_TERMLESS = 0.05  # of the images; a stray few without terms do not show that there is a background

_GREY = 5  # levels between the channels of a grey picture
_LEAST_COLOURED = 0.25  # of what is not blank, in sections of tissue
_MOST_SHADOW = 0.01  # of the middle of such sections; photographs have about a tenth
_LEAST_TEXTURE = 4  # levels between neighbouring places; real tissue has 8 to 16
_WHOLLY = 0.98  # of an image that shows nothing but a blank and some dust
_LACY = 0.6  # of each part of a picture, that is white in fat
_PARTS = 4  # along a picture's side
_FEWEST_PICTURES = 3
_CLEARLY = 0.25  # more or less common: a difference between shares of the pictures


class Survey(NamedTuple):
    """The masks' settings, as they are without a head.

    Attributes:
        shows_none: whether more than the blanks may have no term, as on any slide.
        filled: ``(instances, 1)``: the share of each region or tile that is not blank.
        always_has_tissue: whether the images are sections, of which a blank one would be a mistake.
    """

    settings: MaskSettings
    shows_none: bool
    filled: Tensor
    always_has_tissue: bool = False


def survey(cases: Sequence[Case], terms: list[str], exclusive: bool) -> Survey:
    """The terms are classes if they are ``exclusive``."""
    shapes = [case.view.layout.ids.shape for case in cases if isinstance(case.view.layout, RegionMap)]
    if not shapes:
        return Survey(MaskSettings(), True, torch.cat([_filled(case, None) for case in cases]))
    zoom = 2 if np.median(np.min(shapes, 1)) < _SMALL else 1
    matches = [i for i, term in enumerate(terms) if re.fullmatch(_HEALTHY, term_key(term))]
    healthy = matches[0] if exclusive and len(matches) == 1 else None
    sources = {i: case.view.picture for i, case in enumerate(cases) if case.view.picture is not None}
    decoded = read_ahead(Picture.pixels, sources.values(), _AT_ONCE, torch.get_num_threads())
    grids = {i: map_grid(cases[i].view.batch_shape, zoom) for i in sources}  # few, so that they share batches
    pictures = {i: resample(pixels[None], *grids[i]) for pixels, i in zip(decoded, sources)}
    kinds, glass_terms = _blanks([cases[i] for i in pictures], list(pictures.values()))
    beside_findings = kinds
    # White without any stain on it is a surface such as paper, on which a faint finding may lie.
    if "white" in kinds and not _are_coloured(list(pictures.values())):
        beside_findings = [kind for kind in kinds if kind != "white"]
    termless = [i for i, case in enumerate(cases) if not case.allowed.any()]
    healthy_images = [i for i in termless if not _is_blank(cases[i], pictures.get(i), beside_findings)]
    shows_none = len(terms) == 1 or len(healthy_images) >= _LEAST_TERMLESS * len(cases)
    background = shows_none or healthy is not None
    kinds = beside_findings if background else kinds
    blanks = dict(zip(pictures, _blank_places(list(pictures.values()), kinds)))
    filled = torch.cat([_filled(case, blanks.get(i)) for i, case in enumerate(cases)])
    settings = MaskSettings(
        zoom, background=background, healthy=healthy, blank=kinds, glass_terms=glass_terms
    )
    always_has_tissue = "glass" in kinds and len(terms) > 1 and len(termless) < _LEAST_TERMLESS * len(cases)
    return Survey(settings, shows_none, filled, always_has_tissue)


def _for_each(work: Callable[[Tensor], Tensor], pictures: Sequence[Tensor]) -> list[Tensor]:
    """The result for each ``(1, 3, h, w)`` picture, from batches of one shape."""
    results: dict[int, Tensor] = {}
    for shape in {each.shape for each in pictures}:
        rows = [i for i, each in enumerate(pictures) if each.shape == shape]
        for span in spans(len(rows), _AT_ONCE):
            results |= dict(zip(rows[span], work(torch.cat([pictures[i] for i in rows[span]])).split(1)))
    return [results[i] for i in range(len(pictures))]


def _blank_places(pictures: Sequence[Tensor], kinds: Sequence[str]) -> list[Tensor]:
    """``(1, h, w)`` booleans for each picture."""
    return _for_each(lambda batch: blank_places(batch, kinds)[:, 0], pictures)


def _filled(case: Case, blank: Tensor | None) -> Tensor:
    """`Survey.filled` for one input, from its ``(1, h, w)`` blank places."""
    count = len(case.scores)
    if blank is None or not isinstance(case.view.layout, RegionMap):
        return torch.ones(count, 1, device="cpu", dtype=torch.float32)
    owners = enlarge(case.view.layout.ids[None], blank.shape[1], blank.shape[2]).long()
    places = owners.flatten().bincount(minlength=count)
    return 1 - (owners[blank].bincount(minlength=count).float() / places.clamp_min(1))[:, None]


def _is_blank(case: Case, small: Tensor | None, kinds: Sequence[str]) -> bool:
    if small is None:
        return bool(is_glass(case.bag).all())
    return bool(blank_places(small, kinds).float().mean() > _WHOLLY)


def _blanks(cases: Sequence[Case], pictures: Sequence[Tensor]) -> tuple[list[str], list[int]]:
    """The ``blank`` and the ``glass_terms`` of `MaskSettings`, from ``(1, 3, h, w)`` pictures."""
    if not pictures:
        return [], []
    labels = np.array([case.required for case in cases])
    lit = [] if _have_shadows(pictures) else _for_each(evenly_lit, pictures)
    are_sections = bool(lit) and _are_coloured(lit)
    are_tissue = are_sections and _are_textured(lit)

    def terms_of(kind: str) -> np.ndarray:
        return _labelled_terms(kind, pictures, labels, are_tissue) | _outlined_terms(kind, pictures, cases)

    of_white = terms_of("white")
    # In a grey scan, black is as much a part of the picture as any other shade.
    is_grey = np.mean([float(_tints(each).mean()) for each in pictures]) <= _GREY
    black = [] if is_grey or terms_of("black").any() else ["black"]
    if not are_sections:
        return black if of_white.any() else ["white", *black], []
    dark = ["dark"] if black and not terms_of("dark").any() else black
    of_glass = of_white | terms_of("glass") | _lacy_terms(lit, labels)
    return dark if of_glass.any() else ["glass", *dark], np.flatnonzero(of_glass).tolist()


def _labelled_terms(
    kind: str, pictures: Sequence[Tensor], labels: np.ndarray, are_tissue: bool
) -> np.ndarray:
    """``(terms,)`` booleans: those of wholly blank pictures, and those that go with the kind as the sky does.

    Blank tiles with the usual mix of terms only carry their slides'. Glass goes with whatever lies at a
    section's edge. That does not count if the pictures ``are_tissue``, or have the colours of H&E or PAS.
    """
    shares = np.array([blank.numpy().mean() for blank in _blank_places(pictures, [kind])])
    if 2 * labels[shares > _WHOLLY].sum() > labels.sum():
        return np.ones(labels.shape[1], bool)
    among, excess = _shares_among(shares == 1, labels)
    given = (among > 0.5) & (np.abs(excess).max() > _CLEARLY)
    is_bright = kind in ("white", "glass")
    if is_bright and are_tissue:
        return given
    among, excess = _shares_among(shares > 0, labels)
    going_with = (among > 0.4) & (excess > _CLEARLY)
    if is_bright and going_with.any():
        stained = _for_each(lambda batch: is_stained(batch, ["glass"]), pictures)
        going_with &= bool(torch.cat(stained).float().mean() <= 0.5)
    return given | going_with


def _lacy_terms(lit: Sequence[Tensor], labels: np.ndarray) -> np.ndarray:
    """``(terms,)`` booleans: those such as fat, most of whose pictures are mostly white in every part."""
    whites = [F.adaptive_avg_pool2d((each.amin(1) > WHITE).float(), _PARTS) for each in lit]
    is_lacy = np.array([[float(parts.min()) > _LACY] for parts in whites])
    among, excess = np.hstack([_shares_among(has_term, is_lacy) for has_term in labels.T])
    return (among > 0.5) & (excess > _CLEARLY)


def _shares_among(marked: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How common each column is among the ``marked`` pictures, and by how much more than among the others."""
    if min(marked.sum(), (~marked).sum()) < _FEWEST_PICTURES:
        return np.zeros(columns.shape[1]), np.zeros(columns.shape[1])
    among = columns[marked].mean(0)
    return among, among - columns[~marked].mean(0)


def _outlined_terms(kind: str, pictures: Sequence[Tensor], cases: Sequence[Case]) -> np.ndarray:
    """``(terms,)`` booleans: those that the outlines give to that kind of blank, if they mark most of it."""
    marks = np.concatenate([_marks_on(case, small, kind) for case, small in zip(cases, pictures)])
    counts = (marks[:, None] == np.arange(len(cases[0].allowed))).sum(0)
    return (counts > 0) & (2 * counts.sum() > len(marks))


def _marks_on(case: Case, small: Tensor, kind: str) -> np.ndarray:
    """The outlines' labels on one kind of blank."""
    if case.drawn is None or not isinstance(case.view.layout, RegionMap):
        return np.zeros(0)
    height, width = case.view.layout.size
    marks = case.drawn.draw((0, 0, width, height), small.shape[2:], (width, height))
    return marks[blank_places(small, [kind])[0, 0].numpy()]


def _have_shadows(pictures: Sequence[Tensor]) -> bool:
    """Light passes through a section, so only the corners of its picture may be dark."""
    middles = [each[0].amax(0).tensor_split(3)[1].tensor_split(3, 1)[1].flatten() for each in pictures]
    return bool((torch.cat(middles) <= DARK).float().mean() > _MOST_SHADOW)


def _are_coloured(pictures: Sequence[Tensor]) -> bool:
    """Whether what lies on the white has colour, as a stain has and a scratch has not."""
    blanks = _blank_places(pictures, ["white", "black"])
    tints = torch.cat([_tints(each)[~blank] for each, blank in zip(pictures, blanks)])
    return bool((tints >= TINT).sum() > _LEAST_COLOURED * len(tints))


def _are_textured(lit: Sequence[Tensor]) -> bool:
    """Whether what lies on the glass varies from place to place, as tissue does and a drawing does not."""
    blanks = _blank_places(lit, ["white", "dark"])
    steps = torch.cat([each.amin(1).diff(dim=2)[~blank[..., 1:]] for each, blank in zip(lit, blanks)])
    return bool(steps.abs().median() > _LEAST_TEXTURE)


def _tints(pixels: Tensor) -> Tensor:
    return pixels.amax(1) - pixels.amin(1)
