"""SLIC superpixels (Achanta et al.) as small matrix products, connected by construction."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

_FAR = 1e4  # the colour of the centres outside the grid


@dataclass(frozen=True)
class Grid:
    """``rows x columns`` square cells of ``cell`` pixels, one superpixel to a cell."""

    rows: int
    columns: int
    cell: int

    @classmethod
    def plan(cls, height: int, width: int, nodes: int) -> "Grid":
        """About ``nodes`` cells of up to 8 pixels, in the image's shape and never larger than it."""
        side = max(1.0, math.sqrt(height * width / nodes))
        rows, columns = (min(nodes, max(1, round(length / side))) for length in (height, width))
        return cls(rows, columns, max(1, min(8, height // rows, width // columns)))

    @property
    def nodes(self) -> int:
        return self.rows * self.columns

    @property
    def size(self) -> tuple[int, int]:
        return self.rows * self.cell, self.columns * self.cell

    def to_cells(self, maps: Tensor) -> Tensor:
        """``(B, C, h, w) -> (B, nodes, C, cell^2)``."""
        batch, channels = maps.shape[:2]
        cut = maps.reshape(batch, channels, self.rows, self.cell, self.columns, self.cell)
        return cut.permute(0, 2, 4, 1, 3, 5).reshape(batch, self.nodes, channels, -1)

    def to_image(self, cells: Tensor) -> Tensor:
        """``(B, nodes, cell^2) -> (B, h, w)``."""
        cut = cells.view(-1, self.rows, self.columns, self.cell, self.cell)
        return cut.transpose(2, 3).reshape(-1, *self.size)

    def window(self, reach: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """The cells within ``reach`` of each, ``(nodes, (2 reach + 1)^2)``, and which of them exist."""
        steps = torch.arange(-reach, reach + 1, device=device)
        row = (torch.arange(self.rows, device=device)[:, None] + steps)[:, None, :, None]
        column = (torch.arange(self.columns, device=device)[:, None] + steps)[None, :, None, :]
        inside = (row >= 0) & (row < self.rows) & (column >= 0) & (column < self.columns)
        index = row.clamp(0, self.rows - 1) * self.columns + column.clamp(0, self.columns - 1)
        return index.reshape(self.nodes, -1), inside.reshape(self.nodes, -1)


def coordinates(height: int, width: int, like: Tensor) -> Tensor:
    """``(2, height, width)`` rows and columns."""
    rows, columns = (torch.arange(n, device=like.device, dtype=like.dtype) for n in (height, width))
    return torch.stack(torch.meshgrid(rows, columns, indexing="ij"))


def slic(luv: Tensor, grid: Grid, compactness: float, rounds: int = 3) -> Tensor:
    """``(B, 3, h, w)`` at the grid's size to ``(B, h, w)`` superpixels: each connected, none empty."""
    batch, device = len(luv), luv.device
    position = coordinates(*grid.size, luv)
    position = (position - position.mean((1, 2), keepdim=True)) * (compactness / grid.cell)
    fixed = torch.cat([position, torch.ones_like(position[:1])]).expand(batch, -1, -1, -1)
    pixels = grid.to_cells(torch.cat([luv, fixed], 1))  # (B, nodes, 6, cell^2): L, u, v, y, x, 1
    around, inside = grid.window(1, device)
    penalty = (~inside * _FAR**2)[..., None]
    centres = pixels.mean(-1)
    for step in range(rounds):
        # |p - c|^2 without |p|^2, which is the same for the nine centres that compete for a pixel.
        terms = torch.cat([-2 * centres[..., :5], centres[..., :5].square().sum(-1, keepdim=True)], -1)
        rivals = terms.index_select(1, around.flatten()).view(batch, grid.nodes, 9, 6)
        rivals[..., 5:] += penalty
        cost = rivals @ pixels
        own = cost[:, :, 4].clone()
        best = cost.amin(2, keepdim=True)
        member = cost.le_(best)
        if step < rounds - 1:
            parts = (member @ pixels.mT).flatten(1, 2)
            sums = torch.zeros_like(centres).scatter_add_(1, around.view(1, -1, 1).expand_as(parts), parts)
            centres = torch.where(sums[..., 5:] > 0, sums / sums[..., 5:], centres)
    labels = member.mul_(around[..., None]).amax(2)

    # One seed in each cell: the pixel nearest to the centre among those that chose it, if any did.
    offset = (pixels[:, :, 3:5] - centres[:, :, 3:5, None]).square_().sum(2)
    seed = offset.add_((own - best[:, :, 0]).sign_(), alpha=_FAR**2).argmin(-1, keepdim=True)
    labels.scatter_(2, seed, around[:, 4:5].to(labels.dtype).expand(batch, -1, -1))
    seeds = torch.zeros_like(labels, dtype=torch.uint8).scatter_(2, seed, 1)
    return _connect(grid.to_image(labels.to(torch.int16)), grid.to_image(seeds), grid.cell)


def _connect(labels: Tensor, seeds: Tensor, cell: int) -> Tensor:
    """Keep what a flood from each seed reaches; the other pixels go to an adjacent superpixel.

    Every cell holds a seed, so ``cell - 1`` rounds of growth cover the image, with no test needed.
    """
    height, width = labels.shape[1:]
    # With a border of zeros the images flatten into one row, where each shift is a contiguous slice.
    marks, reached = F.pad(labels + 1, (0, 1, 0, 1)).flatten(), F.pad(seeds, (0, 1, 0, 1)).flatten()
    moves = []
    for shift in (1, width + 1):
        ahead, behind = slice(shift, None), slice(None, -shift)
        same = (marks[ahead] == marks[behind]).view(torch.uint8)
        moves += [(ahead, behind, same), (behind, ahead, same)]
    floods = [(reached[to], reached[origin], same) for to, origin, same in moves]
    for _ in range(cell + 2):
        for to, origin, same in floods:
            to.bitwise_or_(origin & same)
    missing = marks.sign() - reached
    marks *= reached
    growths = [(marks[to], marks[origin], missing[to]) for to, origin, _ in moves]
    for _ in range(cell - 1):
        for to, origin, open_ in growths:
            taken = origin * open_
            to.add_(taken)
            open_.sub_(taken.clamp_max_(1))
    return (marks.view(-1, height + 1, width + 1)[:, :height, :width] - 1).long()


def describe(luv: Tensor, labels: Tensor, grid: Grid) -> tuple[Tensor, Tensor, Tensor]:
    """Each superpixel's mean colour ``(B, N, 3)``, centre in cells ``(B, N, 2)`` and area ``(B, N)``."""
    position = coordinates(*grid.size, luv) / grid.cell
    fixed = torch.cat([position, torch.ones_like(position[:1])]).expand(len(luv), -1, -1, -1)
    values = torch.cat([luv, fixed], 1).flatten(2)
    sums = values.new_zeros(len(luv), 6, grid.nodes)
    sums = sums.scatter_add_(2, labels.flatten(1)[:, None].expand_as(values), values).mT
    means = sums / sums[..., 5:]
    return means[..., :3], means[..., 3:5], sums[..., 5] / grid.cell**2


def touching(labels: Tensor, grid: Grid) -> Tensor:
    """``(B, N, 25)``: the superpixels that share a border with each, padded with its own number."""
    batch, nodes = len(labels), grid.nodes
    border = torch.zeros(batch, nodes * nodes, dtype=torch.bool, device=labels.device)
    rows = labels * nodes
    border.scatter_(1, (rows[:, 1:] + labels[:, :-1]).flatten(1), True)
    border.scatter_(1, (rows[:, :, 1:] + labels[:, :, :-1]).flatten(1), True)
    around, inside = grid.window(2, labels.device)
    own = around[:, 12:13]
    shared = border[:, own * nodes + around] | border[:, around * nodes + own]
    return torch.where(shared & inside, around, own)
