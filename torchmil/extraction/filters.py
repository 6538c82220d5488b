"""The filters' responses by cell, which the cut and the maps both read."""

from collections.abc import Sequence

from torch import Tensor

from torchmil.kernels.cells import CELL, filter_pyramid, resized


def cell_grid(shape: Sequence[int], zoom: int) -> tuple[int, int]:
    """The rows and columns of the cells over a picture of that height and width."""
    rows, columns = (max(1, round(side * zoom / CELL)) for side in shape)
    return rows, columns


def in_cells(planes: Tensor, zoom: int) -> Tensor:
    """``(B, C, H, W)`` floats, enlarged by ``zoom`` and to sides of whole cells."""
    rows, columns = cell_grid(planes.shape[2:], zoom)
    return resized(planes, CELL * rows, CELL * columns)


def run_filters(luv: Tensor, zoom: int = 1) -> Tensor:
    """The `filter_pyramid` of ``(B, 3, H, W)`` pictures of any size."""
    return filter_pyramid(in_cells(luv, zoom))
