"""SLIC, and the connected pieces of a graph."""

import numpy as np
import torch
from numpy import float32 as f32
from numpy import uint64 as u64  # an unsigned index needs no test for wrapping, so its loop vectorises
from torch import Tensor

from torchmil.kernels.cpu.compiling import clear, exact, in_parallel, reordered
from torchmil.kernels.superpixels import NO_OFFER, ROUNDS, Grid

# Connected pieces by a flood from each unvisited node, and the joining of strays.


def components(labels: Tensor, neighbours: Tensor) -> Tensor:
    piece = labels.new_full(labels.shape, -1)
    scratch = [(labels.shape[1], np.int64)]
    in_parallel(
        _components,
        len(labels),
        neighbours.numel(),
        labels.contiguous(),
        neighbours.contiguous(),
        piece,
        scratch=scratch,
    )
    return piece


@exact
def _components(
    start: int, stop: int, labels: np.ndarray, neighbours: np.ndarray, piece: np.ndarray, stack: np.ndarray
) -> None:
    for image in range(start, stop):
        for first in range(labels.shape[1]):
            if piece[image, first] >= 0:
                continue
            piece[image, first], stack[0], depth = first, first, 1
            while depth:
                depth -= 1
                node = stack[depth]
                for k in range(neighbours.shape[2]):
                    other = neighbours[image, node, k]
                    if piece[image, other] < 0 and labels[image, other] == labels[image, first]:
                        piece[image, other], stack[depth] = first, other
                        depth += 1


def join_strays(region: Tensor, piece: Tensor, neighbours: Tensor, price: Tensor, count: int) -> Tensor:
    joined = region.clone(memory_format=torch.contiguous_format)
    graph = piece.contiguous(), neighbours.contiguous(), price.contiguous()
    scratch = [(piece.shape[1], np.int64)]
    in_parallel(_join, len(region), neighbours.numel(), *graph, count, joined, scratch=scratch)
    return joined


@exact
def _join(
    start: int,
    stop: int,
    piece: np.ndarray,
    neighbours: np.ndarray,
    price: np.ndarray,
    count: int,
    region: np.ndarray,
    best: np.ndarray,
) -> None:
    nodes = piece.shape[1]
    for image in range(start, stop):
        changed = True
        while changed:
            for node in range(nodes):
                best[node] = NO_OFFER
            for node in range(nodes):
                for k in range(neighbours.shape[2] if region[image, node] < 0 else 0):
                    theirs, mine = region[image, neighbours[image, node, k]], piece[image, node]
                    if theirs >= 0:
                        best[mine] = min(best[mine], np.int64(price[image, node, k]) * count + theirs)
            changed = False
            for node in range(nodes):
                if best[piece[image, node]] < NO_OFFER:
                    region[image, node], changed = best[piece[image, node]] % count, True


# SLIC with its connecting, an image at a time.


def slic(luv: Tensor, grid: Grid, compactness: float) -> Tensor:
    labels = luv.new_empty(luv[:, 0].shape, dtype=torch.int64)
    (height, width), nodes, size = grid.size, grid.nodes, grid.cell**2
    marks = 2, (height + 2) * (width + 1)  # two copies of the reference's, inside a border of zeros
    scratch = [((5 * nodes, size), f32), ((nodes, 5), f32), ((nodes, size), np.int32)]
    scratch += [((nodes, 6), np.float64), ((3, size), f32), (marks, np.int16)]
    in_parallel(
        _slic,
        len(luv),
        10 * luv.numel(),
        luv.contiguous(),
        grid.cell,
        f32(compactness / grid.cell),
        labels,
        scratch=scratch,
    )
    return labels


@exact
def _slic(
    start: int,
    stop: int,
    luv: np.ndarray,
    cell: int,
    weight: np.ndarray,
    labels: np.ndarray,
    pixels: np.ndarray,
    centres: np.ndarray,
    choice: np.ndarray,
    sums: np.ndarray,
    costs: np.ndarray,
    marks: np.ndarray,
) -> None:
    height, width = luv.shape[2:]
    nodes, columns, line = len(centres), width // cell, width + 1
    for image in range(start, stop):
        for node in range(nodes):
            top, left = node // columns * cell, node % columns * cell
            for y in range(cell):
                for x in range(cell):
                    at = u64(y * cell + x)
                    for c in range(3):
                        pixels[5 * node + c, at] = luv[image, c, u64(top + y), u64(left + x)]
                    pixels[5 * node + 3, at] = (f32(top + y) - f32(height - 1) * f32(0.5)) * weight
                    pixels[5 * node + 4, at] = (f32(left + x) - f32(width - 1) * f32(0.5)) * weight
                    choice[node, at] = node
        for _ in range(ROUNDS):
            _move_centres(pixels, choice, centres, sums)
            _choose(pixels, centres, columns, choice, costs)
        for node in range(nodes):
            corner = (node // columns * cell + 1) * line + node % columns * cell
            seed, least = corner, f32(np.inf)
            for y in range(cell):
                for x in range(cell):
                    at = u64(y * cell + x)
                    dy, dx = (
                        pixels[5 * node + 3, at] - centres[node, 3],
                        pixels[5 * node + 4, at] - centres[node, 4],
                    )
                    offset = dy * dy + dx * dx + (f32(0) if choice[node, at] == node else f32(1e8))
                    marks[0, corner + y * line + x] = -1 - choice[node, at]
                    if offset < least:
                        seed, least = corner + y * line + x, offset
            marks[0, seed] = node + 1
        for step in range(4 * (2 * cell + 1)):
            shift = (line if step & 2 else 1) * (1 if step & 1 else -1)
            before, after = marks[step & 1], marks[1 - (step & 1)]
            _spread(before[line:-line], before[line + shift :], step < 4 * (cell + 2), after[line:])
        for y in range(height):
            for x in range(width):
                labels[image, y, x] = marks[0, u64((y + 1) * line + x)] - 1


@exact
def _spread(marks: np.ndarray, neighbours: np.ndarray, flooding: bool, out: np.ndarray) -> None:
    for i in range(len(marks)):
        mine, other = marks[i], neighbours[i]
        offered = (other > 0) & ((np.int16(other + mine) == 0) | (not flooding))
        out[i] = other if offered & (mine < 0) else mine


@reordered
def _move_centres(pixels: np.ndarray, choice: np.ndarray, centres: np.ndarray, sums: np.ndarray) -> None:
    clear(sums)
    for node in range(len(centres)):
        rival = np.int32(-1)
        while True:  # through the centres that this cell's pixels chose, in rising order
            following = np.int32(len(centres))
            for i in range(choice.shape[1]):
                following = min(
                    following, choice[node, i] if choice[node, i] > rival else np.int32(len(centres))
                )
            if following == len(centres):
                break
            rival = following
            light = u = v = y = x = count = f32(0)
            for i in range(choice.shape[1]):
                member = f32(choice[node, i] == rival)
                light, u = light + member * pixels[5 * node, i], u + member * pixels[5 * node + 1, i]
                v, y = v + member * pixels[5 * node + 2, i], y + member * pixels[5 * node + 3, i]
                x, count = x + member * pixels[5 * node + 4, i], count + member
            for c, total in enumerate((light, u, v, y, x, count)):
                sums[rival, c] += total
    for node in range(len(centres)):
        if sums[node, 5]:
            for c in range(5):
                centres[node, c] = sums[node, c] / sums[node, 5]


@exact
def _choose(
    pixels: np.ndarray, centres: np.ndarray, columns: int, choice: np.ndarray, costs: np.ndarray
) -> None:
    """Give each pixel to the nearest of the nine centres around its cell; in a tie, the last."""
    nodes, size = choice.shape
    cost, least, chosen = costs[0], costs[1], costs[2]
    for node in range(nodes):
        row, column, first = node // columns, node % columns, u64(5 * node)
        for i in range(size):
            least[i], chosen[i] = np.inf, 0
        for r in range(max(row - 1, 0), min(row + 2, nodes // columns)):
            for rival in range(r * columns + max(column - 1, 0), r * columns + min(column + 2, columns)):
                centre = (
                    centres[rival, 0],
                    centres[rival, 1],
                    centres[rival, 2],
                    centres[rival, 3],
                    centres[rival, 4],
                )
                for i in range(size):
                    total = f32(0)
                    for c in range(5):
                        step = pixels[first + u64(c), i] - centre[c]
                        total += step * step
                    cost[i] = total
                for i in range(size):
                    chosen[i] += f32(cost[i] <= least[i]) * (f32(rival) - chosen[i])
                    least[i] = min(least[i], cost[i])
        for i in range(size):
            choice[node, i] = np.int32(chosen[i])


def touching(labels: Tensor, grid: Grid) -> Tensor:
    neighbours = labels.new_empty(len(labels), grid.nodes, 25)
    scratch = [((grid.nodes, 2), np.int32)]
    in_parallel(
        _touching,
        len(labels),
        4 * labels.numel(),
        labels.contiguous(),
        grid.columns,
        neighbours,
        scratch=scratch,
    )
    return neighbours


@exact
def _touching(
    start: int, stop: int, labels: np.ndarray, columns: int, neighbours: np.ndarray, places: np.ndarray
) -> None:
    height, width = labels.shape[1:]
    for image in range(start, stop):
        for node in range(neighbours.shape[1]):
            places[node, 0], places[node, 1] = node // columns, node % columns
            for k in range(25):
                neighbours[image, node, k] = node
        for y in range(height):
            for x in range(width):
                a = labels[image, y, x]
                for b in (labels[image, y, min(x + 1, width - 1)], labels[image, min(y + 1, height - 1), x]):
                    if a != b:
                        dy, dx = places[b, 0] - places[a, 0], places[b, 1] - places[a, 1]
                        if abs(dy) <= 2 and abs(dx) <= 2:
                            neighbours[image, a, 12 + 5 * dy + dx], neighbours[image, b, 12 - 5 * dy - dx] = (
                                b,
                                a,
                            )
