"""SLIC superpixels (Achanta et al.), connected by construction, and which of them touch."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.core.devices import kept_table
from torchmil.kernels.dispatch import kernel

# Connected pieces of a graph that is given as ``(B, N, K)`` lists of neighbours, each link both ways.

NO_OFFER = 2**50


def _at(values: Tensor, neighbours: Tensor) -> Tensor:
    return values.gather(1, neighbours.flatten(1)).view_as(neighbours)


@kernel
def components(labels: Tensor, neighbours: Tensor) -> Tensor:
    """``(B, N)``: the lowest node of each node's connected piece of equal labels."""
    parent = torch.arange(labels.shape[1], device=labels.device).expand_as(labels)
    links = torch.where(_at(labels, neighbours) == labels[..., None], neighbours, parent[..., None])
    while True:
        for _ in range(6):  # nearly always enough, so that one test is all that the host reads
            before = parent
            lowest = _at(parent.float(), links).amin(-1).long()  # float minima vectorise
            parent = torch.minimum(parent.scatter_reduce(1, parent, lowest, "amin"), lowest)
            for _ in range(3):
                parent = parent.gather(1, parent)
        if (parent == before).all():
            return parent


@kernel
def join_strays(region: Tensor, piece: Tensor, neighbours: Tensor, price: Tensor, count: int) -> Tensor:
    """Give each piece whose ``region (B, N)`` is -1 to the region across its cheapest link, in rounds.

    ``price (B, N, K)`` holds whole numbers, and regions are numbered below ``count``. A piece that no
    region can reach stays -1.
    """
    # An offer is price x count + region, so the lowest offer names its own region.
    region, price = region.double(), price.double() * count
    while True:
        for _ in range(3):
            before = region
            offers = _at(region.masked_fill(region < 0, NO_OFFER), neighbours).add_(price).amin(-1)
            best = (
                torch.full_like(offers, NO_OFFER).scatter_reduce_(1, piece, offers, "amin").gather(1, piece)
            )
            region = torch.where((region < 0) & (best < NO_OFFER), best % count, region)
        if ((region >= 0).all(1) | (region == before).all(1)).all():
            return region.long()


# SLIC.

ROUNDS = 3
_FAR = 1e8  # a squared distance beyond any real one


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

    @kept_table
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


def pixels_by_cell(luv: Tensor, grid: Grid, compactness: float) -> Tensor:
    """``(B, nodes, 6, cell^2)``: each pixel's L, u, v, weighted row and column, and a 1."""
    position = coordinates(*grid.size, luv)
    position = (position - position.mean((1, 2), keepdim=True)) * (compactness / grid.cell)
    fixed = torch.cat([position, torch.ones_like(position[:1])]).expand(len(luv), -1, -1, -1)
    return grid.to_cells(torch.cat([luv, fixed], 1))


def move_centres(centres: Tensor, parts: Tensor, grid: Grid) -> Tensor:
    """Each centre to the mean of its pixels, from ``(B, nodes, 9, 6)`` sums by cell and by chosen centre.

    A centre gathers from its nine cells, because scattered sums have no fixed order on a GPU.
    """
    inside = grid.window(1, centres.device)[1]
    sums = (parts.flatten(1, 2)[:, _facing(grid, centres.device)] * inside[..., None]).sum(2)
    return torch.where(sums[..., 5:] > 0, sums / sums[..., 5:], centres)


@kept_table
def _facing(grid: Grid, device: torch.device) -> Tensor:
    """``(nodes, 9)``: where each centre stands among the nine of each of the cells around it."""
    return 9 * grid.window(1, device)[0] + torch.arange(8, -1, -1, device=device)


@kernel
def slic(luv: Tensor, grid: Grid, compactness: float) -> Tensor:
    """``(B, 3, h, w)`` at the grid's size to ``(B, h, w)`` superpixels: each connected, none empty."""
    pixels = pixels_by_cell(luv, grid, compactness)
    around, inside = grid.window(1, luv.device)
    centres = pixels.mean(-1)
    for step in range(ROUNDS):
        # |p - c|^2 without |p|^2, which is the same for the nine centres that compete for a pixel.
        terms = torch.cat([-2 * centres[..., :5], centres[..., :5].square().sum(-1, keepdim=True)], -1)
        rivals = terms[:, around]
        rivals[..., 5] += ~inside * _FAR
        cost = rivals @ pixels
        member = cost.le_(cost.amin(2, keepdim=True))
        if step < ROUNDS - 1:
            centres = move_centres(centres, member @ pixels.mT, grid)
    marks = (member * (around[..., None] + 1)).amax(2).to(torch.int16)

    # One seed in each cell: the pixel nearest to the centre among those that chose it, if any did.
    offset = (pixels[:, :, 3:5] - centres[:, :, 3:5, None]).square().sum(2)
    seed = (offset + (1 - member[:, :, 4]) * _FAR).argmin(-1, keepdim=True)
    own = (around[:, 4:5] + 1).to(torch.int16).expand(len(luv), -1, -1)
    return _connect(grid.to_image(marks.neg().scatter_(2, seed, own)), grid.cell).long() - 1


def _connect(marks: Tensor, cell: int) -> Tensor:
    """Flood each superpixel from its seed, then give the pixels left over to an adjacent superpixel.

    A mark is a superpixel's number plus one, and negative until the flood reaches its pixel. Every cell
    holds a seed, so ``cell - 1`` rounds of growth cover the image, with no test needed.
    """
    height, width = marks.shape[1:]
    # With a border of zeros the images flatten into one row, where each shift is a contiguous slice.
    row = F.pad(marks, (0, 1, 0, 1)).flatten()
    pairs = [(row[shift:], row[:-shift]) for shift in (1, width + 1)]
    moves = [move for pair in pairs for move in (pair, pair[::-1])]
    for flooding in [True] * (cell + 2) + [False] * (cell - 1):
        for to, origin in moves:
            offered = origin == -to if flooding else origin > 0
            to.add_((origin - to) * (offered & (to < 0)))
    return row.view(-1, height + 1, width + 1)[:, :height, :width]


@kernel
def touching(labels: Tensor, grid: Grid) -> Tensor:
    """``(B, N, 25)``: the superpixels within two cells that share a border with each, or else its own."""
    batch, nodes = len(labels), grid.nodes
    border = torch.zeros(batch, nodes * nodes, dtype=torch.bool, device=labels.device)
    rows = labels * nodes
    border.scatter_(1, (rows[:, 1:] + labels[:, :-1]).flatten(1), True)
    border.scatter_(1, (rows[:, :, 1:] + labels[:, :, :-1]).flatten(1), True)
    around, inside = grid.window(2, labels.device)
    own = around[:, 12:13]
    shared = border[:, own * nodes + around] | border[:, around * nodes + own]
    return torch.where(shared & inside, around, own)
