"""The blank parts of a picture, which get no term: the glass around a section, and black corners."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from torchmil.core.devices import can_read, upload
from torchmil.extraction.features.glass import white_and_stained

KINDS = ("white", "black")
_BLACK = 10  # of 255
_GREY = 5  # of 255, between the channels of a grey picture
_TINT = 20  # of 255, between the channels of white
_FLAT = 4  # of 255; pale tissue has more texture
_DIMMER = 8  # of 255
_REACH = 6  # places
_RIM = 2  # places beside a flat stretch, which tissue or dust keeps from being flat
_MARGIN = 3  # places, that count as the edge
_LEAST_SHARE = 0.01  # of the picture, for a blank at its edge
_LARGEST_LUMEN = 0.03
_WHOLLY = 0.98
_FEWEST_PICTURES = 3


def blank_places(pixels: Tensor, kinds: Collection[str]) -> Tensor:
    """``(B, 1, h, w)`` booleans for ``(B, 3, h, w)`` in 0..255: the flat stretches of those kinds.

    A small one inside the tissue is a lumen, and keeps its term.

    >>> pixels = torch.full((1, 3, 40, 40), 120.0)
    >>> pixels[..., :4] = pixels[..., 3:6, 6:9] = 250
    >>> blank_places(pixels, KINDS)[0, 0, 4, :12].int().tolist()
    [1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0]
    """
    if not kinds:
        return torch.zeros_like(pixels[:, :1], dtype=torch.bool)
    search = _on_host if can_read(pixels) else _operator
    return search(pixels, "white" in kinds, "black" in kinds)


def _on_host(pixels: Tensor, white: bool, black: bool) -> Tensor:
    blanks = [_of_picture(each, white, black) for each in pixels.cpu().numpy().round().astype(np.uint8)]
    return upload(np.stack(blanks)[:, None], pixels.device)


# No graph can hold the search for connected stretches, so it stands in one as an operator.
_operator = torch.library.custom_op("torchmil::blank_places", _on_host, mutates_args=())
_operator.register_fake(
    lambda pixels, *_: torch.empty_like(
        pixels[:, :1], dtype=torch.bool, memory_format=torch.contiguous_format
    )
)


def _of_picture(pixels: np.ndarray, with_white: bool, with_black: bool) -> np.ndarray:
    low, high = pixels.min(0), pixels.max(0)
    white = (low > 204) & (high - low < _TINT) & with_white
    # In a grey scan, black is as much a part of the picture as any other shade.
    black = (high <= _BLACK) & (with_black and (high - low).mean() > _GREY)
    if (white | black).mean() < _LEAST_SHARE:
        return np.zeros_like(white)
    is_kind = white | ndimage.maximum_filter(black, 3)  # with the grey rim between black and glass
    is_flat = ndimage.maximum_filter(low, 2) - ndimage.minimum_filter(low, 2) <= _FLAT
    stretches, count = ndimage.label(white & is_flat | black)
    shares = np.bincount(ndimage.maximum_filter(stretches, 3).ravel(), minlength=count + 1) / low.size
    at_edge = np.zeros(count + 1, bool)
    at_edge[stretches[:_MARGIN]] = at_edge[stretches[-_MARGIN:]] = True
    at_edge[stretches[:, :_MARGIN]] = at_edge[stretches[:, -_MARGIN:]] = True
    kept = shares >= np.where(at_edge, _LEAST_SHARE, _LARGEST_LUMEN)
    kept[0] = False
    blank = kept[stretches]
    if not blank.any():
        return np.asarray(blank)
    if (glass := blank & white).any():  # it goes on between loose cells, where it is as bright
        blank = _grown(blank, _REACH, low >= np.median(low[glass]) - _DIMMER)
    return _grown(blank, _RIM, is_kind)


def _grown(places: np.ndarray, steps: int, within: np.ndarray) -> np.ndarray:
    return np.asarray(ndimage.binary_dilation(places, np.ones((3, 3)), steps, mask=within))


def termless_kinds(pictures: Sequence[Tensor], labels: np.ndarray) -> list[str]:
    """The kinds of blank that have no term in some ``(1, 3, h, w)`` training pictures.

    A kind has one if wholly blank pictures have terms, or if it goes with a term, as white goes with the sky.
    In H&E and PAS, white goes with whatever lies at the tissue's edge, and that does not count.
    """
    shares = {
        kind: np.array([blank_places(each, [kind]).numpy().mean() for each in pictures]) for kind in KINDS
    }
    stained = _are_stained(pictures)
    kinds = []
    for kind in KINDS:
        has = shares[kind] > 0
        whole = labels.sum(1)[shares[kind] > _WHOLLY] > 0
        has_term = len(whole) >= _FEWEST_PICTURES and whole.mean() > 0.5
        if min(has.sum(), (~has).sum()) >= _FEWEST_PICTURES and not (kind == "white" and stained):
            beside, elsewhere = labels[has].mean(0), labels[~has].mean(0)
            has_term |= ((beside > 0.4) & (beside > elsewhere + 0.25)).any()
        kinds += [] if has_term else [kind]
    return kinds


def _are_stained(pictures: Sequence[Tensor]) -> bool:
    return bool(np.mean([bool(white_and_stained(pixels / 255)[1]) for pixels in pictures]) > 0.5)
