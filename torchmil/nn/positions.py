"""Tell each tile what lies around it."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchmil.bags import Bags, packed_rows
from torchmil.bags.segments import bag_max
from torchmil.errors import InputError
from torchmil.runtime import upload


class PyramidPositions(nn.Module):
    """TransMIL's position encoding: depthwise convolutions of 7, 5 and 3 cells over a grid of the tiles.

    The paper folds the list of tiles into a square. Here a square of as many cells, and at most ``grid`` a
    side, is laid over the tiles' coordinates. Tiles that share a cell are averaged. Neither the origin nor
    the unit of the coordinates matters, and far-flung tiles cost no more memory than dense ones.
    """

    def __init__(self, width: int, grid: int | None) -> None:
        super().__init__()
        self.grid = grid
        device = torch.get_default_device()
        self.kernels = nn.ParameterList(
            torch.zeros(width, 1, side, side, device=device) for side in (7, 5, 3)
        )

    def forward(self, bags: Bags) -> Tensor:
        """``(total, width)`` to add to the instances."""
        assert bags.coords is not None
        if bags.coords.shape[1:] != (2,):
            raise InputError(f"coords must be (instances, 2), got {tuple(bags.coords.shape)}")
        x = bags.instances
        cells = self._cells(bags)
        if torch.compiler.is_compiling():  # which cannot sort the bags by size
            side = self.grid or torch.sym_int(torch.sym_sqrt(x.shape[0])) + 1
            return self._around(x, cells, bags.bag_index, bags.sizes.shape[0], side)
        sides = np.ceil(np.sqrt(bags.host_sizes)).astype(np.int64).clip(None, self.grid or 2**31)
        result = torch.zeros_like(x)
        kinds = np.ceil(np.log2(np.maximum(sides, 4)))
        for kind in np.unique(kinds):  # grids of similar sizes share one convolution
            members = np.flatnonzero(kinds == kind)
            sizes = bags.host_sizes[members]
            rows = upload(packed_rows(bags.host_starts[members], sizes), x.device)
            sheet = upload(np.repeat(np.arange(len(members)), sizes), x.device)
            around = self._around(
                x.index_select(0, rows), cells[rows], sheet, len(members), int(sides[members].max())
            )
            result = result.index_copy(0, rows, around)
        return result

    def _cells(self, bags: Bags) -> Tensor:
        """``(total, 2)``: each tile's column and row in its bag's grid."""
        assert bags.coords is not None
        owner = bags.bag_index
        coords = bags.coords.double().nan_to_num(0, 0, 0)
        sides = bags.sizes.double().sqrt().ceil().clamp_max(self.grid or 2**31)
        offsets = coords + bag_max(-coords, bags.sizes)[owner]
        extents = bag_max(offsets, bags.sizes).amax(1).clamp_min(1e-30)
        return (offsets * ((sides - 1) / extents)[owner, None] + 0.5001).long()

    def _around(self, x: Tensor, cells: Tensor, sheet: Tensor, sheets: int, side: int) -> Tensor:
        """Lay each tile on its ``sheet`` of ``side`` x ``side`` cells, convolve, and read its cell back."""
        kernel = sum(F.pad(each, [(7 - each.shape[-1]) // 2] * 4) for each in self.kernels)
        cell = (sheet * side + cells[:, 1]) * side + cells[:, 0]
        counts = x.new_zeros(sheets * side * side, 1).index_add(0, cell, torch.ones_like(x[:, :1]))
        sums = x.new_zeros(counts.shape[0], x.shape[1]).index_add(0, cell, x)
        means = (sums / counts.clamp_min(1)).view(sheets, side, side, x.shape[1]).permute(0, 3, 1, 2)
        mixed = F.conv2d(means, kernel, padding=3, groups=x.shape[1])  # type: ignore[arg-type]
        return mixed.permute(0, 2, 3, 1).flatten(0, 2).index_select(0, cell).to(x.dtype)
