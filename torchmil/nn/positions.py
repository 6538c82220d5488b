"""Tell each tile what lies around it."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchmil.bags import Bags, packed_rows
from torchmil.errors import InputError
from torchmil.functional.segments import bag_max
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
        x, owner, coords = bags.instances, bags.bag_index, bags.coords.double().nan_to_num(0, 0, 0)
        sides = np.ceil(np.sqrt(bags.host_sizes)).astype(np.int64).clip(None, self.grid or 2**31)
        offsets = coords + bag_max(-coords, bags.sizes)[owner]
        extents = bag_max(offsets, bags.sizes).amax(1).clamp_min(1e-30)
        cells = (offsets * ((upload(sides, x.device) - 1) / extents)[owner, None] + 0.5001).long()
        kernel = sum(F.pad(each, [(7 - each.shape[-1]) // 2] * 4) for each in self.kernels)
        result, kinds = torch.zeros_like(x), np.ceil(np.log2(np.maximum(sides, 4)))
        for kind in np.unique(kinds):  # grids of similar sizes share one convolution
            members = np.flatnonzero(kinds == kind)
            side, sizes = int(sides[members].max()), bags.host_sizes[members]
            rows = upload(packed_rows(bags.host_starts[members], sizes), x.device)
            sheet = upload(np.repeat(np.arange(len(members)), sizes), x.device)
            cell = (sheet * side + cells[rows, 1]) * side + cells[rows, 0]
            counts = x.new_zeros(len(members) * side * side, 1).index_add_(0, cell, x.new_ones(len(cell), 1))
            sums = x.new_zeros(len(counts), x.shape[1]).index_add(0, cell, x.index_select(0, rows))
            means = (sums / counts.clamp_min(1)).view(-1, side, side, x.shape[1]).permute(0, 3, 1, 2)
            mixed = F.conv2d(means, kernel, padding=3, groups=x.shape[1])  # type: ignore[arg-type]
            around = mixed.permute(0, 2, 3, 1).flatten(0, 2).index_select(0, cell)
            result = result.index_copy(0, rows, around.to(x.dtype))
        return result
