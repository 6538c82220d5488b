"""Distances between bags: five instances against a strip of others, reduced before the next five.

They are sums of direct differences, which do not cancel as a matrix product does.
"""

import numpy as np
import torch
from numpy import float32 as f32
from numpy import uint64 as u64  # an unsigned index needs no test for wrapping, so its loop vectorises
from torch import Tensor

from torchmil.core.bags import Bags
from torchmil.kernels.cpu.compiling import DISTANCE_LANES as LANES
from torchmil.kernels.cpu.compiling import DISTANCE_ROWS as ROWS
from torchmil.kernels.cpu.compiling import add_squared_distances, decay, in_parallel, reordered
from torchmil.kernels.distances import FADED, WIDEST_FOR_POINTS

_STRIP_FLOATS = 2**16  # a strip stays in the second-level cache
_ALL, _TRIANGLE, _LISTED, _NEAREST = range(4)


def bag_distances(a: Bags, b: Bags, likeness: bool = False, memory_budget: int | None = None) -> Tensor:
    if len(a) < min(len(b), torch.get_num_threads()):  # threads share the left side's bags
        return bag_distances(b, a, likeness).mT.contiguous()
    everyone = np.arange(len(b))[None]
    return _run(a, b.instances, b.host_sizes, everyone, _TRIANGLE if a is b else _ALL, 1 + likeness)


def listed_distances(a: Bags, b: Bags, index: Tensor, memory_budget: int | None = None) -> Tensor:
    return _run(a, b.instances, b.host_sizes, index.contiguous().numpy(), _LISTED, 1)[0]


def nearest_instances(bags: Bags, points: Tensor, memory_budget: int | None = None) -> Tensor:
    if bags.width > WIDEST_FOR_POINTS:
        return NotImplemented
    return _run(bags, points, np.ones(len(points), np.int64), np.arange(len(points))[None], _NEAREST, 1)[0]


def _run(a: Bags, y: Tensor, sizes: np.ndarray, index: np.ndarray, mode: int, layers: int) -> Tensor:
    a_edges, b_edges = (np.concatenate([[0], each.cumsum()]) for each in (a.host_sizes, sizes))
    work = a.host_sizes * (len(y) - a_edges[:-1] if mode == _TRIANGLE else 1)
    threads = torch.get_num_threads()
    # Each thread gets a run of bags with an even share of the work.
    shares = np.searchsorted(work.cumsum() - work / 2, np.linspace(0, work.sum(), threads + 1))
    shares = np.arange(len(a) + 1) if mode == _LISTED else shares
    out = np.zeros((layers, len(a), index.shape[1]), f32)
    sides = a.instances.float().contiguous(), a_edges, y.float().contiguous(), b_edges
    strip = LANES * min(max(_STRIP_FLOATS // (LANES * a.width), 2), 32)
    scratch = [((ROWS, a.width), f32), ((strip // LANES, a.width, LANES), f32), ((ROWS + 3, strip), f32)]
    scratch += [(strip + 1, np.int64), (len(a.instances), f32)]
    elements = len(a.instances) * y.numel() // 16
    in_parallel(_compare, len(shares) - 1, elements, shares, *sides, index, mode, out, scratch=scratch)
    return torch.from_numpy(out)


@reordered
def _compare(
    start: int,
    end: int,
    shares: np.ndarray,
    x: np.ndarray,
    a: np.ndarray,
    y: np.ndarray,
    b: np.ndarray,
    index: np.ndarray,
    mode: int,
    out: np.ndarray,
    block: np.ndarray,
    panels: np.ndarray,
    squared: np.ndarray,
    ends: np.ndarray,
    carried: np.ndarray,
) -> None:
    """Each share of the bags of ``x`` against its list of the bags of ``y``; ``a`` and ``b`` are their edges.

    A listed bag may go on in the next strip, so ``carried`` keeps each row's least distance to it so far.
    """
    width, alike, strip = x.shape[1], len(out) > 1, squared.shape[1]
    column_least, column_likeness, row_sums = squared[ROWS], squared[ROWS + 1], squared[ROWS + 2]
    for share in range(start, end):
        first, last, listed = shares[share], shares[share + 1], index[share if mode == _LISTED else 0]
        place, slot, ends[0] = first if mode == _TRIANGLE else 0, 0, 0
        while place < len(listed):
            base, resumed, used, parts = place, slot > 0, 0, 0
            while used < strip and place < len(listed):
                source = b[listed[place]] + slot
                for k in range(width):
                    panels[u64(used // LANES), k, u64(used % LANES)] = y[source, k]
                used, slot = used + 1, slot + 1
                parts, ends[place - base + 1] = place - base + 1, used
                if source + 1 == b[listed[place] + 1]:
                    place, slot = place + 1, 0
            stop = a[min(last, base + parts)] if mode == _TRIANGLE else a[last]
            bag = first
            for row in range(a[first], stop):
                r = (row - a[first]) % ROWS
                if r == 0:
                    for i in range(ROWS):
                        for k in range(width):
                            block[i, k] = x[min(row + i, stop - 1), k]
                        for j in range(strip):
                            squared[i, j] = 0
                    for j in range(0, used, LANES):
                        add_squared_distances(
                            (squared, j, strip), (block, 0, width, 1), (panels, j * width, LANES), width
                        )
                if row == a[bag]:
                    for j in range(used):
                        column_least[j], column_likeness[j], row_sums[j] = np.inf, 0, 0
                for j in range(used):
                    column_least[j] = min(column_least[j], squared[r, j])
                for j in range(used if alike else 0):
                    column_likeness[j] += decay(min(squared[r, j], f32(FADED)))
                for part in range(0 if mode == _NEAREST else parts):
                    least = carried[row - a[first]] if resumed and part == 0 else f32(np.inf)
                    for j in range(u64(ends[part]), u64(ends[part + 1])):
                        least = min(least, squared[r, j])
                    if base + part < place:
                        row_sums[part] += np.sqrt(least)
                    else:
                        carried[row - a[first]] = least
                if row + 1 < a[bag + 1]:
                    continue
                size = a[bag + 1] - a[bag]
                for j in range(used if mode == _NEAREST else 0):
                    out[0, bag, u64(base + j)] = column_least[j]
                for part in range(0 if mode == _NEAREST else parts):
                    other = base + part
                    if mode == _TRIANGLE and other < bag:
                        continue
                    total, likeness, theirs = row_sums[part], f32(0), b[listed[other] + 1] - b[listed[other]]
                    for j in range(u64(ends[part]), u64(ends[part + 1])):
                        total, likeness = total + np.sqrt(column_least[j]), likeness + column_likeness[j]
                    out[0, bag, other] += total / f32(size + theirs)
                    if alike:
                        out[1, bag, other] += likeness / f32(size * theirs)
                    for layer in range(len(out) if mode == _TRIANGLE else 0):
                        out[layer, other, bag] = out[layer, bag, other]
                bag += 1
