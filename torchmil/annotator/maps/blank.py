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
_FLAT = 5  # of 255; pale tissue has more texture
_PLAIN = 0.65  # of a blank's places are flat, in spite of dust and noise
_NECK = 3  # places: a blank does not reach into a lumen through a narrower gap
_MARGIN = 4  # places: this near the edge, a blank reaches through any gap
_LEAST_SHARE = 0.01  # of the picture, for a blank at its edge
_LARGEST_LUMEN = 0.03
_WHOLLY = 0.98
_FEWEST_PICTURES = 3


def blank_places(pixels: Tensor, kinds: Collection[str]) -> Tensor:
    """``(B, 1, h, w)`` booleans for ``(B, 3, h, w)`` in 0..255: the flat stretches of those kinds.

    A small one inside the tissue is a lumen, and keeps its term.

    >>> pixels = torch.full((1, 3, 9, 12), 120.0)
    >>> pixels[..., :4] = pixels[..., 3:6, 6:9] = 250
    >>> blank_places(pixels, KINDS)[0, 0, 4].int().tolist()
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
    white = (low > 204) & (high - low < 16) & with_white
    # In a grey scan, black is as much a part of the picture as any other shade.
    black = (high <= _BLACK) & (with_black and (high - low).mean() > _FLAT)
    if (white | black).mean() < _LEAST_SHARE:
        return np.zeros_like(white)
    is_kind = white | ndimage.maximum_filter(black, 3)  # with the grey rim between black and glass
    stretches, _ = ndimage.label(ndimage.minimum_filter(is_kind, _NECK))
    is_flat = ndimage.maximum_filter(low, 2) - ndimage.minimum_filter(low, 2) <= _FLAT
    flat_shares = np.bincount(stretches.ravel(), (is_flat | black).ravel()) / is_kind.size
    shares = np.bincount(stretches.ravel()) / is_kind.size
    at_edge = np.isin(np.arange(len(shares)), stretches[_near_edge(stretches.shape, _NECK)])
    with_rim = np.bincount(ndimage.maximum_filter(stretches, _NECK).ravel(), minlength=len(shares))
    is_large = (at_edge & (with_rim >= _LEAST_SHARE * is_kind.size)) | (shares >= _LARGEST_LUMEN)
    kept = is_large & (flat_shares > _PLAIN * shares)
    kept[0] = False
    blank = ndimage.maximum_filter(kept[stretches], _NECK + 2) & is_kind
    along_edge = is_kind & _near_edge(is_kind.shape, _MARGIN)
    return np.asarray(ndimage.binary_propagation(blank, mask=along_edge))


def _near_edge(shape: tuple[int, ...], places: int) -> np.ndarray:
    near = np.ones(shape, bool)
    near[places:-places, places:-places] = False
    return near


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
