"""Random changes to a batch of examples, which keep what is known of each cell true."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.localization.head.examples import Examples
from torchmil.localization.head.network import CELL
from torchmil.runtime import Draws

_STAIN_SPREAD = 0.11  # of the logarithm of each channel's power
_ZOOM_SPREAD = 0.12  # of the logarithm
_SHIFT_SPREAD = 0.15  # of half the side
_MIXED = 0.5  # of the pictures
_DROPPED_CHANNELS = 0.3
_BLIND = 0.4  # of the pictures


def augmented(batch: Examples, paint_glass: bool, draws: Draws) -> Examples:
    batch = _moved(batch, draws)
    batch = _restained(batch, draws)
    batch = _mixed(batch, draws)
    if paint_glass:
        batch = _with_glass(batch, draws)
    return _with_fewer_maps(batch, draws)


def _moved(batch: Examples, draws: Draws) -> Examples:
    """Each picture turned, mirrored, zoomed and shifted at random. Beyond its edges lies its reflection."""
    count, _, height, width = batch.pixels.shape
    turn, mirror = draws.uniform(2, count)
    zoom, x, y = draws.normal(3, count)
    scale = (_ZOOM_SPREAD * zoom).exp()
    angle = 2 * torch.pi * turn
    cos = scale * angle.cos()
    sin = scale * angle.sin()
    sign = 1 - 2 * mirror.round()
    across = [sign * cos, -sin * height / width, _SHIFT_SPREAD * x]
    down = [sign * sin * width / height, cos, _SHIFT_SPREAD * y]
    matrices = torch.stack(across + down, 1).view(count, 2, 3)
    cells = _places(matrices, batch.allowed)
    grids = [_sampled(grid, cells) for grid in batch.grids[1:]]
    return Examples._make([_sampled(batch.pixels, _places(matrices, batch.pixels)), *grids, batch.required])


def _places(matrices: Tensor, grid: Tensor) -> Tensor:
    return F.affine_grid(matrices, list(grid.shape), align_corners=False)


def _sampled(grid: Tensor, places: Tensor) -> Tensor:
    """The nearest values, since interpolation would blur the textures."""
    return F.grid_sample(grid, places, "nearest", "reflection", align_corners=False) if grid.numel() else grid


def _restained(batch: Examples, draws: Draws) -> Examples:
    """Each channel raised to a random power, as a stronger or weaker stain would. White stays white."""
    count = len(batch.pixels)
    powers = (_STAIN_SPREAD * (draws.normal(count, 3, 1, 1) + draws.normal(count, 1, 1, 1))).exp()
    return batch._replace(pixels=batch.pixels.clamp_min(1e-3).log_().mul_(powers).exp_())


def _mixed(batch: Examples, draws: Draws) -> Examples:
    """Half of the pictures get patches of another. The head thereby sees borders whose place is known."""
    count = len(batch.pixels)
    chosen = draws.uniform(count, 1, 1, 1) < _MIXED
    field = F.interpolate(draws.normal(count, 1, 3, 3), batch.allowed.shape[2:], mode="bilinear")
    patches = ((field > 0) & chosen).float()
    grids = [torch.lerp(grid, grid.roll(1, 0), _like(patches, grid)) for grid in batch.grids]
    return Examples._make([*grids, batch.required * ~chosen[:, :, 0, 0]])


def _with_glass(batch: Examples, draws: Draws) -> Examples:
    """Paint glass on some pictures. Beyond an edge it has no term, and a hole keeps the term around it."""
    count, _, rows, columns = batch.allowed.shape
    y = torch.linspace(-1, 1, rows, device=draws.device)[:, None]
    x = torch.linspace(-1, 1, columns, device=draws.device)
    kind, angle, a, b, size, grey = draws.uniform(6, count, 1, 1, 1)
    across = x * (2 * torch.pi * angle).cos() + y * (2 * torch.pi * angle).sin()
    outside = ((across > 1.8 * size - 1.2) & (kind < 1 / 16)).float()
    hole = (torch.hypot(x - a + 0.5, y - b + 0.5) < 0.1 + 0.2 * size) & (kind > 15 / 16)
    white = 0.88 + 0.12 * grey + 0.01 * draws.normal(count, 3, 1, 1)
    none = (torch.arange(batch.allowed.shape[1], device=draws.device) == batch.allowed.shape[1] - 1).float()
    return batch._replace(
        pixels=torch.lerp(batch.pixels, white.clamp_max(1), _like(outside + hole, batch.pixels)),
        allowed=torch.lerp(batch.allowed, none[:, None, None], outside),
        teacher=batch.teacher * (1 - outside),
        outlines=batch.outlines * (1 - outside),
        required=batch.required * (kind[:, :, 0, 0] >= 1 / 16),
    )


def _with_fewer_maps(batch: Examples, draws: Draws) -> Examples:
    """Drop some of a backbone's channels, and for some pictures all, so that none is learned by heart."""
    count, channels = batch.maps.shape[:2]
    kept = draws.uniform(count, channels, 1, 1) >= _DROPPED_CHANNELS
    seeing = draws.uniform(count, 1, 1, 1) >= _BLIND
    return batch._replace(maps=batch.maps * (kept * seeing / (1 - _DROPPED_CHANNELS)))


def _like(cells: Tensor, grid: Tensor) -> Tensor:
    """Values for cells, enlarged if the grid is one of pixels."""
    return (
        cells
        if cells.shape[2:] == grid.shape[2:]
        else cells.repeat_interleave(CELL, 3).repeat_interleave(CELL, 2)
    )
