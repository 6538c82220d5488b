"""The filters' responses by cell, which the cut and the maps both read."""

from collections.abc import Sequence

from torch import Tensor

from torchmil.kernels.cells import CELL, filter_pyramid, resized


def cell_grid(shape: Sequence[int], zoom: int) -> tuple[int, int]:
    """The rows and columns of the cells over a picture of that height and width."""
    rows, columns = (max(1, round(side * zoom / CELL)) for side in shape)
    return rows, columns


def run_filters(luv: Tensor, zoom: int = 1) -> Tensor:
    """The `filter_pyramid` of ``(B, 3, H, W)`` pictures of any size, which are first enlarged by ``zoom``."""
    rows, columns = cell_grid(luv.shape[2:], zoom)
    return filter_pyramid(resized(luv, CELL * rows, CELL * columns))
