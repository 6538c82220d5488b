"""The feature sources and the distances written plainly, on NumPy, scikit-image, SciPy and PyWavelets.

The tests take their expected values from here, and the benchmark its peers. To be fair as a peer,
each colour space and wavelet level is computed once per image, and only the reductions go by region.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pywt
from scipy.sparse import csr_matrix, diags
from scipy.spatial.distance import cdist
from skimage.color import rgb2hsv, rgb2luv


def average_hausdorff(a: Sequence[np.ndarray], b: Sequence[np.ndarray]) -> np.ndarray:
    def pair(d: np.ndarray) -> float:
        return (d.min(0).sum() + d.min(1).sum()) / sum(d.shape)

    return np.array([[pair(cdist(x, y)) for y in b] for x in a])


def covering(regions: np.ndarray, truth: np.ndarray) -> float:
    """Arbelaez et al.: each true segment's best overlap with a region, weighted by its area."""
    count = regions.max() + 1
    joint = np.bincount((truth * count + regions).ravel(), minlength=(truth.max() + 1) * count).reshape(
        -1, count
    )
    area = joint.sum(1, keepdims=True)
    return float((joint / np.maximum(area + joint.sum(0) - joint, 1)).max(1) @ area[:, 0] / truth.size)


def sparse_graph(graph: Any) -> csr_matrix:
    """The weights of a batch's first pixel graph as a SciPy matrix, without the padding."""
    planes = graph.weights[0].double().cpu().numpy()
    upper = diags([plane[:-shift] for plane, shift in zip(planes, graph.shifts)], graph.shifts).tocsr()
    real = np.flatnonzero(graph.degree[0].cpu().numpy() > 0)
    return csr_matrix((upper + upper.T)[real][:, real])


def _haar(plane: np.ndarray) -> list[np.ndarray]:
    low, details = pywt.dwt2(plane, "haar", mode="symmetric")
    return [low, *details]


def _grid(values: np.ndarray, levels: tuple[int, ...], low: Any, high: Any) -> np.ndarray:
    scaled = (values - np.array(low)) / (np.array(high) - np.array(low)) * levels
    return np.ravel_multi_index(tuple(np.floor(scaled + 1e-4).astype(int).T), levels, mode="clip").T


class PerRegion:
    """One ``(H, W, 3)`` uint8 image. Each source is a method of a region's mask and its pixels' places."""

    def __init__(self, image: np.ndarray) -> None:
        self.image = image

    def describe(self, regions: np.ndarray, sources: Iterable[str]) -> np.ndarray:
        rows = []
        for region in range(regions.max() + 1):
            self.mask = regions == region
            self.y, self.x = np.nonzero(self.mask)
            rows.append(np.concatenate([np.ravel(getattr(self, source)()) for source in sources]))
        return np.array(rows)

    @cached_property
    def luv(self) -> np.ndarray:
        return rgb2luv(self.image)

    @cached_property
    def hsv(self) -> np.ndarray:
        return rgb2hsv(self.image)

    @cached_property
    def pyramid(self) -> list[list[np.ndarray]]:
        levels = [_haar(self.luv[..., 0])]
        for _ in range(2):
            levels.append(_haar(levels[-1][0]))
        return levels

    @cached_property
    def tree(self) -> list[np.ndarray]:
        levels = [self.pyramid[0]]
        for _ in range(2):
            levels.append([child for i, band in enumerate(levels[-1]) if i % 4 < 3 for child in _haar(band)])
        return [np.abs(np.stack(bands, -1)) for bands in levels]

    @cached_property
    def blocks(self) -> np.ndarray:
        details = np.stack(self.pyramid[0][1:], -1)
        details = np.pad(details, [(0, side % 2) for side in details.shape[:2]] + [(0, 0)], mode="edge")
        return np.sqrt((details**2).reshape(len(details) // 2, 2, -1, 2, 3).mean((1, 3)))

    @cached_property
    def colours(self) -> np.ndarray:
        return _grid(self.hsv, (6, 3, 2), 0, 1)

    @cached_property
    def edges(self) -> list[np.ndarray]:
        """MPEG-7's filters, on the means of the four quarters of each block."""
        filters = np.array(
            [
                [1, 1, -1, -1],
                [1, -1, 1, -1],
                [2**0.5, 0, 0, -(2**0.5)],
                [0, 2**0.5, -(2**0.5), 0],
                [2, -2, -2, 2],
            ]
        )
        kinds = []
        for plane in [self.luv[..., 0], self.pyramid[0][0] / 2, self.pyramid[1][0] / 4]:
            plane = np.pad(plane, [(0, side % 2) for side in plane.shape], mode="edge")
            quarters = np.stack([plane[i::2, j::2] for i in (0, 1) for j in (0, 1)], -1)
            strength = np.abs(quarters @ filters.T) - 0.004 * np.arange(5)
            kinds.append(np.where(strength.max(-1) >= 4, strength.argmax(-1), 5))
        return kinds

    def _cells(self, coarse: np.ndarray, level: int) -> tuple[np.ndarray, np.ndarray]:
        """The cells of a coarse map that the region touches, and its share in each."""
        counts = np.bincount((self.y >> level) * coarse.shape[1] + (self.x >> level))
        touched = np.flatnonzero(counts)
        return coarse.reshape(-1, *coarse.shape[2:])[touched], counts[touched] / len(self.y)

    def _histogram(self, bins: np.ndarray) -> np.ndarray:
        return np.sqrt(np.bincount(bins, minlength=64) / len(bins))

    def _statistics(self, levels: list[np.ndarray]) -> np.ndarray:
        columns = []
        for level, bands in enumerate(levels, 1):
            values, shares = self._cells(bands, level)
            mean = shares @ values
            columns += [mean, np.sqrt(shares @ (values - mean) ** 2)]
        return np.concatenate(columns)

    def hsv_histogram(self) -> np.ndarray:
        return self._histogram(_grid(self.hsv[self.mask], (8, 4, 2), 0, 1))

    def rgb_histogram(self) -> np.ndarray:
        return self._histogram(_grid(self.image[self.mask], (4, 4, 4), 0, 255))

    def luv_histogram(self) -> np.ndarray:
        return self._histogram(_grid(self.luv[self.mask], (4, 4, 4), (0, -30, -30), (100, 50, 50)))

    def color_moments(self) -> np.ndarray:
        values = self.luv[self.mask]
        centred = values - values.mean(0)
        return np.array([values.mean(0), values.std(0), np.cbrt((centred * centred * centred).mean(0))])

    def correlogram(self) -> np.ndarray:
        box = np.s_[self.y.min() : self.y.max() + 1, self.x.min() : self.x.max() + 1]
        colours = np.where(self.mask[box], self.colours[box], 36)
        counts = [
            sum(np.bincount(c[d:][c[d:] == c[:-d]], minlength=37)[:36] for c in (colours, colours.T))
            for d in (1, 3, 5, 7)
        ]
        return np.sqrt(np.array(counts) / (2 * len(self.y)))

    @cached_property
    def magnitudes(self) -> list[np.ndarray]:
        return [np.abs(np.stack(bands, -1)) for bands in self.pyramid]

    def pyramid_wavelet(self) -> np.ndarray:
        return self._statistics(self.magnitudes)

    def tree_wavelet(self) -> np.ndarray:
        return self._statistics(self.tree)

    def edge_histogram(self) -> np.ndarray:
        return np.sqrt(
            [np.bincount(*self._cells(kinds, level), 6)[:5] for level, kinds in enumerate(self.edges, 1)]
        )

    def inertia(self) -> list[float]:
        radius = np.hypot(self.y - self.y.mean(), self.x - self.x.mean())
        return [
            (radius**g).sum() / len(radius) ** (1 + g / 2) / (2 / ((g + 2) * np.pi ** (g / 2)))
            for g in (1, 2, 3)
        ]

    def size(self) -> float:
        return len(self.y) / self.mask.size

    def position(self) -> np.ndarray:
        return (np.array([self.y.mean(), self.x.mean()]) + 0.5) / self.mask.shape

    def dwt(self) -> np.ndarray:
        values, shares = self._cells(self.blocks, 2)
        return np.concatenate([self.luv[self.mask].mean(0), shares @ values, self.inertia()])

    def lbp(self) -> np.ndarray:
        bits = [f"{code:08b}" for code in range(256)]
        uniform = [
            code
            for code, word in enumerate(bits)
            if sum(a != b for a, b in zip(word, word[1:] + word[0])) <= 2
        ]
        ring = [(-1, -1), (-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1)]
        shares = []
        for level, light in enumerate([self.luv[..., 0], self.pyramid[0][0] / 2, self.pyramid[1][0] / 4]):
            y, x = np.nonzero(self.mask[:: 2**level, :: 2**level])
            padded = np.pad(light, 1, mode="edge")
            codes = sum(
                (padded[y + 1 + dy, x + 1 + dx] > light[y, x] + 1) << bit for bit, (dy, dx) in enumerate(ring)
            )
            counts = np.bincount(codes, minlength=256)
            shares.append(np.append(counts[uniform], len(y) - counts[uniform].sum()) / max(1, len(y)))
        return np.sqrt(shares)
