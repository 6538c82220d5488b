"""Teach the head that bare glass has no term, while a lumen keeps the term of its gland."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from torchmil.features.glass import white_and_stained
from torchmil.localization.head.examples import Examples
from torchmil.localization.head.network import CELL
from torchmil.runtime import spans

_WIDE = 7  # cells: a gap that is narrower may be a lumen
_LEAST_OUTLINED = 50  # cells of wide glass, from which outlines may say that glass has a term
_AT_ONCE = 64


def with_bare_glass(examples: Examples, glass_counts: bool) -> tuple[Examples, bool]:
    """The examples with none on wide glass at their edges, and whether glass is none in these pictures.

    It is not in photographs, nor if blank images had a term (``glass_counts``), nor if outlines give it one.
    """
    if glass_counts:
        return examples, False
    parts = [white_and_stained(examples.pixels[span]) for span in spans(len(examples.pixels), _AT_ONCE)]
    white, stained = map(torch.cat, zip(*parts))
    found = F.avg_pool2d((white & stained)[:, None].float(), CELL) > 0.5
    wide, open_to_edge = _outside(found)
    outlined = (examples.outlines * wide).sum((0, 2, 3), dtype=torch.float32)
    if stained.float().mean() < 0.5 or outlined[:-1].sum() > outlined[-1].clamp_min(_LEAST_OUTLINED):
        return examples, False
    unknown = ~examples.outlines.any(1, keepdim=True)
    wide = wide & unknown
    terms = examples.allowed[:, :-1] & ~wide
    none = examples.allowed[:, -1:] | open_to_edge
    return examples._replace(allowed=torch.cat([terms, none], 1), teacher=examples.teacher * ~found), True


def _outside(found: Tensor) -> tuple[Tensor, Tensor]:
    """Of ``(N, 1, h, w)`` glass: the wide glass that reaches the edge, and all that is joined to that."""
    cells = found.cpu().numpy()
    side = min(_WIDE, *cells.shape[2:])
    square = np.ones((1, 1, side, side))
    cross = ndimage.generate_binary_structure(2, 1)[None, None]
    cores = ndimage.binary_erosion(cells, square, border_value=1)
    edge = np.ones_like(cells)
    edge[..., 1:-1, 1:-1] = False
    joined = ndimage.binary_propagation(cores & edge, cross, cells)
    wide = ndimage.binary_dilation(cores & joined, square) & cells
    return torch.from_numpy(wide).to(found.device), torch.from_numpy(joined).to(found.device)
