"""Normalized Cut (Shi and Malik): its graphs, their eigenvectors, and the way from those to regions."""

import math
from functools import cache
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.core.devices import Draws, can_read, full_precision
from torchmil.core.errors import InputError, check_choice, check_count, check_positive
from torchmil.core.layouts import enlarge
from torchmil.core.types import Record
from torchmil.extraction.filters import run_filters
from torchmil.extraction.segmentation.base import (
    Segmenter,
    bounded_size,
    keep_largest,
    pixel_neighbours,
    shrink_to_luv,
)
from torchmil.kernels.cells import resized
from torchmil.kernels.regions import Partition, region_histogram, region_moments, region_shapes
from torchmil.kernels.spectral import (
    FAINTEST,
    affinity,
    inverse_iteration,
    nearest_rotation,
    orthonormal,
    pivoted_columns,
    pivots,
    rayleigh_ritz,
)
from torchmil.kernels.superpixels import Grid, slic, touching
from torchmil.kernels.texture import PATTERNS, binary_patterns, haar

# A batch of images as superpixels: the nodes of the graph that is cut, and of the masks.


class Nodes(NamedTuple):
    """About as many superpixels as were asked for, on a small copy of each image."""

    grid: Grid
    luv: Tensor  # (B, 3, h, w)
    partition: Partition
    colour: Tensor  # (B, N, 3) mean LUV
    centre: Tensor  # (B, N, 2) row and column, in cells
    pixels: Tensor  # (B, N)

    @property
    def area(self) -> Tensor:
        """``(B, N)`` in cells."""
        return self.pixels / self.grid.cell**2

    def paint(self, labels: Tensor) -> Tensor:
        """``(B, N)`` to ``(B, h, w)``."""
        return labels.gather(1, self.partition.ids.flatten(1)).view_as(self.partition.ids)

    def sample(self, cells: Tensor) -> Tensor:
        """``(B, N, C)``: a ``(B, C, h, w)`` map that is stretched over the image, at each node's centre."""
        row, column = (self.centre + 0.5 / self.grid.cell).unbind(-1)
        places = torch.stack([column / self.grid.columns, row / self.grid.rows], -1)[:, None] * 2 - 1
        return F.grid_sample(cells.float(), places, padding_mode="border", align_corners=False)[:, :, 0].mT

    def average(self, cells: Tensor) -> Tensor:
        """`sample`, of a map that is first averaged down if a node covers more than 2 x 2 of its cells."""
        rows, columns = min(cells.shape[2], 2 * self.grid.rows), min(cells.shape[3], 2 * self.grid.columns)
        return self.sample(resized(cells, rows, columns))

    def wavelet_texture(self) -> Tensor:
        """``(B, N, C)``: each node's colour, contrast at two scales, and local binary patterns."""
        first = haar(self.luv, (0, 1, 2))
        details = []
        for bands, stride in ((first, 2), (haar(first, (0,)), 4)):
            # A mean of logarithms, or one sharp border would make a ring of "texture" along itself.
            logs = bands.unflatten(1, (-1, 4))[:, :, 1:].abs().add_(0.5).log_().flatten(1, 2)
            details.append(region_moments(logs, self.partition, stride)[:, :, 0])
        patterns = region_histogram(binary_patterns(self.luv, 1.0), self.partition, PATTERNS)
        parts = [
            self.colour / 15,
            torch.cat(details, -1) / 1.3,
            2 * (patterns / self.pixels[..., None]).sqrt(),
        ]
        return torch.cat(parts, -1)


def find_nodes(images: Tensor, superpixels: int, compactness: float) -> Nodes:
    """From ``(B, 3, H, W)`` images."""
    grid = Grid.plan(images.shape[-2], images.shape[-1], superpixels)
    luv = shrink_to_luv(images, *grid.size)
    partition = Partition(slic(luv, grid, compactness), grid.nodes)
    colour, shapes = region_moments(luv, partition)[:, :, 0], region_shapes(partition)
    return Nodes(grid, luv, partition, colour, shapes[..., 1:] / grid.cell, shapes[..., 0])


# The two graphs that Normalized Cut works on.


def neighbour_contrast(colour: Tensor, neighbours: Tensor) -> Tensor:
    """``(B, N, K)`` colour distances between nodes ``(B, N, 3)`` and their ``(B, N, K)`` neighbours."""
    planes = colour.mT
    others = planes.gather(2, neighbours.flatten(1)[:, None].expand(-1, 3, -1))
    return (others.unflatten(2, neighbours.shape[1:]) - planes[..., None]).square_().sum(1).sqrt_()


def _median(values: Tensor) -> Tensor:
    """Per image. ``median(dim)`` raises under deterministic algorithms on CUDA; ``topk`` does not."""
    values = values.flatten(1)
    if values.shape[1] == 0:
        return values.new_zeros(len(values))
    return values.topk((values.shape[1] + 1) // 2, largest=False, sorted=False).values.amax(1)


def typical_contrast(planes: Tensor) -> Tensor:
    """``(B,)`` median distance between adjacent entries of ``(B, 3, rows, columns)``."""
    steps = [planes.diff(dim=dim).square().sum(1).flatten(1) for dim in (2, 3)]
    return _median(torch.cat(steps, 1)).sqrt()


def superpixel_affinity(colour: Tensor, centre: Tensor, area: Tensor, scale: Tensor, reach: float) -> Tensor:
    """W = (exp(-colour distance / scale) + 1e-5) x Gaussian(distance; reach) x both areas, ``(B, N, N)``."""
    return affinity(colour / scale[:, None, None], centre / (math.sqrt(2) * reach), area)


def feature_affinity(
    features: Tensor, colour: Tensor, centre: Tensor, area: Tensor, scales: tuple[float, float], reach: float
) -> Tensor:
    """`superpixel_affinity` x exp(-cosine distance / scale) of ``(B, N, C)`` features, centred per image."""
    unit = F.normalize(features - features.mean(1, keepdim=True), dim=-1, eps=1e-3)
    likeness = torch.baddbmm(
        unit.new_ones(()), unit, unit.mT, beta=-1 / scales[0], alpha=1 / scales[0]
    ).exp_()
    return likeness.mul_(affinity(colour / scales[1], centre / (math.sqrt(2) * reach), area))


class PixelGraph:
    """Shi and Malik's graph: pixels within ``radius`` are joined by colour likeness x nearness.

    The weights are one plane per neighbour offset, and products are sums of shifted planes. With
    ``radius`` columns of padding an image flattens into a row, so that each shift is one slice.

    Attributes:
        shifts: the offsets in that row, one for each pair of opposite directions.
        weights: ``(B, shifts, length)``, between entry ``i`` and entry ``i + shift``.
        degree: ``(B, length)``, zero on the padding.
    """

    def __init__(self, luv: Tensor, radius: int, contrast: float) -> None:
        self.height, self.width = luv.shape[-2:]
        self.radius = radius
        offsets = [
            (dy, dx)
            for dy in range(min(radius + 1, self.height))
            for dx in range(-radius, radius + 1)
            if (dy, dx) > (0, 0) and dy * dy + dx * dx <= radius * radius
        ]
        self.shifts = [dy * (self.width + radius) + dx for dy, dx in offsets]
        scale = (contrast * typical_contrast(luv)).clamp_min(1.0)[:, None]
        colour, real = self.flatten(luv), self.flatten(torch.ones_like(luv[:, 0]))
        self.weights = luv.new_zeros(len(luv), len(offsets), real.shape[-1])
        self.degree = torch.zeros_like(real)
        for plane, shift, (dy, dx) in zip(self.weights.unbind(1), self.shifts, offsets):
            distance = (colour[..., shift:] - colour[..., :-shift]).square_().sum(1).sqrt_()
            # The floor ties odd pixels to their neighbours; each would otherwise claim an eigenvector.
            likeness = (-distance / scale).clamp_min_(-FAINTEST).exp_().add_(3e-3)
            nearness = math.exp(-(dy * dy + dx * dx) / (2 * radius * radius))
            plane[:, :-shift] = likeness * real[:, shift:] * real[:, :-shift] * nearness
            self.degree += plane
            self.degree[:, shift:] += plane[:, :-shift]
        self.inverse_root = self.degree.clamp_min(1e-12).rsqrt() * real
        self._normalised = [
            (plane[:, :-shift] * self.inverse_root[:, :-shift] * self.inverse_root[:, shift:])[:, None]
            for plane, shift in zip(self.weights.unbind(1), self.shifts)
        ]

    def flatten(self, maps: Tensor) -> Tensor:
        """``(..., H, W) -> (..., length)``."""
        return F.pad(maps, (0, self.radius)).flatten(-2)

    def unflatten(self, rows: Tensor) -> Tensor:
        """``(..., length) -> (..., H, W)``."""
        return rows.unflatten(-1, (self.height, -1))[..., : self.width]

    def add_product_(self, out: Tensor, vectors: Tensor, factor: float = 1.0) -> Tensor:
        """``out += factor * D^-1/2 W D^-1/2 vectors``, for row vectors ``(B, k, length)``."""
        for plane, shift in zip(self._normalised, self.shifts):
            out[..., :-shift].addcmul_(plane, vectors[..., shift:], value=factor)
            out[..., shift:].addcmul_(plane, vectors[..., :-shift], value=factor)
        return out

    def coarsen(self, groups: Tensor, count: int) -> Tensor:
        """``(B, count, count)``: the weights summed between the ``(B, length)`` groups of pixels."""
        total = self.weights.new_zeros(len(groups), count * count)
        for plane, shift in zip(self.weights.unbind(1), self.shifts):
            total.scatter_add_(1, groups[:, :-shift] * count + groups[:, shift:], plane[:, :-shift])
        total = total.view(-1, count, count)
        return total + total.mT


# Leading eigenvectors of D^-1/2 W D^-1/2, batched over images.


@cache
def _random_start(rows: int, nodes: int, seed: int, device: torch.device) -> Tensor:
    """Kept on the device, so that a cut uploads nothing and can be captured as a CUDA graph."""
    with torch.inference_mode(False):
        return Draws(seed, device).normal(rows, nodes)


def dense_eigenvectors(
    weights: Tensor, count: int, seed: int, solves: int = 4, spare: int | None = None
) -> tuple[Tensor, Tensor]:
    """Shift and invert: one Cholesky factor, a few block solves, then Rayleigh-Ritz.

    Takes ``(B, N, N)`` weights. Returns the ``(B, count)`` eigenvalues and the
    ``(B, count, N)`` eigenvectors mapped back by D^-1/2. The block has ``spare`` more vectors than that.
    """
    nodes, inverse_root = weights.shape[-1], weights.sum(-1).rsqrt_()[:, None]
    draw = _random_start if can_read(weights) else _random_start.__wrapped__
    start = draw(min(nodes, count + (spare or count + 4)), nodes, seed, weights.device)
    basis = inverse_iteration(weights, inverse_root[:, 0], start, solves)
    values, rotation = rayleigh_ritz(basis, (basis * inverse_root) @ weights * inverse_root)
    return values[:, :count], (rotation[:, :count] @ basis) * inverse_root


def pixel_eigenvectors(
    graph: PixelGraph,
    start: Tensor,
    count: int,
    *,
    tolerance: float = 2e-5,
    products: int = 1000,
) -> tuple[Tensor, Tensor]:
    """Chebyshev-filtered subspace iteration (Zhou and Saad), which needs only products with the graph.

    ``start (B, k, length)`` is a rough solution with a few more than ``count`` vectors. An image is
    done, and stays as it is, once a filter moves its eigenvalues by less than ``tolerance``, and
    after ``products`` products at the latest. Returns what `dense_eigenvectors` does.
    """
    basis = start * graph.degree.sqrt()[:, None]
    values = basis.new_full(basis.shape[:2], -1.0)
    done = torch.zeros(len(basis), 1, dtype=torch.bool, device=basis.device)
    # Damp the spectrum below 1 - gap. By Weyl's law the block's eigenvalues lie above that even in a flat
    # image, and edges only raise them. The degree bounds the gain at cosh(degree x sqrt(2 gap)) = cosh(4.5),
    # so that the last vectors of the block survive in float32.
    gap = min(0.9, max(0.006, 1.5 * graph.radius**2 * basis.shape[1] / (graph.height * graph.width)))
    degree = round(4.5 / math.sqrt(2 * gap))
    for _ in range(products // degree):
        fresh = orthonormal(_chebyshev(graph, basis, degree, -1.0, 1 - gap))
        ritz, rotation = rayleigh_ritz(fresh, graph.add_product_(torch.zeros_like(fresh), fresh))
        settled = (ritz - values)[:, :count].abs().amax(1, keepdim=True) < tolerance
        basis = torch.where(done[..., None], basis, rotation @ fresh)
        values = torch.where(done, values, ritz)
        done |= settled
        if done.all():
            break
    return values[:, :count], basis[:, :count] * graph.inverse_root[:, None]


def _chebyshev(graph: PixelGraph, vectors: Tensor, degree: int, low: float, high: float) -> Tensor:
    """T_degree of the operator, with [low, high] mapped to [-1, 1]: bounded there, steep above."""
    centre, half = (high + low) / 2, (high - low) / 2
    previous, current = vectors.clone(), graph.add_product_(vectors * (-centre / half), vectors, 1 / half)
    for _ in range(degree - 1):
        previous.neg_().add_(current, alpha=-2 * centre / half)
        previous, current = current, graph.add_product_(previous, current, 2 / half)
    return current


# From eigenvectors to labels.


def discretize(vectors: Tensor, rounds: int = 4, exact_ties: bool = True) -> Tensor:
    """``(B, p, N)`` eigenvectors to ``(B, N)`` labels, by Yu and Shi's rotation.

    Column-pivoted QR picks p nodes whose embeddings are nearly orthogonal, to start from. Each round
    then rotates the embedding as close to the current labels as it can go, and labels it again.

    Nodes of well separated regions are all orthogonal to within float32's rounding, which varies with the
    batch. With ``exact_ties``, the pivots are chosen in float64, so that rounding does not choose them.
    """
    points = F.normalize(vectors, dim=1, eps=1e-30)
    chosen = (pivots if exact_ties else pivoted_columns)(points)
    target = points.take_along_dim(chosen[:, None], 2).mT
    for _ in range(rounds):
        scores = nearest_rotation(target) @ points
        target = scores.ge_(scores.amax(1, keepdim=True)) @ points.mT
    return (nearest_rotation(target) @ points).mT.argmax(-1)


# The segmenter.

_PIXEL_GRAPH_LIMIT = 32768
# The cosine distance of the features, and the LUV distance, at which affinity falls to 1/e.
_TEXTURE_SCALES, _BACKBONE_SCALES = (0.3, 10.0), (0.25, 20.0)
DEFAULT_REGIONS = 16


class NCut(Segmenter):
    """Cut each image into at most ``regions`` connected regions, numbered from the largest.

    Args:
        regions: how many regions to aim for. Flat and tiny images give fewer.
        nodes: "superpixels", or "pixels" for the original graph, which is far slower. The pixel
            graph works on a copy of at most 32,768 pixels.
        affinity: "colour" joins superpixels that are close in colour. "features" compares a backbone's map
            too, if one is given with the images, or else their texture.
        superpixels: about how many superpixels to make, at most 8,192.
        compactness: SLIC's weight of position against colour.
        contrast: the colour distance at which affinity falls to 1/e, as a multiple of the median
            distance between adjacent nodes. By default 0.33 for superpixels and 2 for pixels. It applies
            to the colour affinity only.
        reach: how far affinity carries. By default 3 superpixels (a Gaussian's deviation), or 3 pixels.
        seed: for the eigensolver's starting vectors.
        memory_budget: bytes of working memory, which sets how many images are cut at once.

    >>> image = torch.zeros(1, 3, 40, 40)
    >>> image[..., 20:] = 1
    >>> NCut(regions=2)(image)[0, 0, 18:22].tolist()
    [0, 0, 1, 1]
    """

    def __init__(
        self,
        regions: int = 10,
        nodes: Literal["superpixels", "pixels"] = "superpixels",
        *,
        affinity: Literal["colour", "features"] = "colour",
        superpixels: int = 384,
        compactness: float = 25.0,
        contrast: float | None = None,
        reach: float | None = None,
        seed: int = 0,
        memory_budget: int | None = None,
    ) -> None:
        super().__init__()
        check_count("regions", regions)
        check_choice("nodes", nodes, ("superpixels", "pixels"))
        check_choice("affinity", affinity, ("colour", "features"))
        if (affinity, nodes) == ("features", "pixels"):
            raise InputError('affinity="features" needs nodes="superpixels"')
        self.affinity = affinity
        check_count("superpixels", superpixels)
        check_count("seed", seed, 0)
        check_positive("compactness", compactness)
        check_positive("contrast", contrast, optional=True)
        check_positive("reach", reach, optional=True)
        self.regions, self.nodes, self.superpixels = int(regions), nodes, min(int(superpixels), 8192)
        self.compactness, self.seed, self.memory_budget = compactness, seed, memory_budget
        self.contrast = contrast or (0.33 if nodes == "superpixels" else 2.0)
        self.reach = reach or 3.0

    def settings(self) -> Record:
        names = ("regions", "nodes", "superpixels", "compactness", "contrast", "reach", "seed")
        # Stored bags are named by these settings, so this one is left out while it has its default.
        later = {} if self.affinity == "colour" else {"affinity": self.affinity}
        return {name: getattr(self, name) for name in names} | later

    @property
    def reads_features(self) -> bool:
        return self.affinity == "features"

    def _bytes_per_image(self, height: int, width: int) -> int:
        grid = Grid.plan(height, width, self.superpixels)
        total = 12 * grid.nodes**2 + 120 * grid.nodes * grid.cell**2 + 48 * height * width
        if self.nodes == "pixels":
            total += min(height * width, _PIXEL_GRAPH_LIMIT) * (400 + 80 * self.regions)
        return total

    def _segment(self, images: Tensor, cells: Tensor | None, filters: Tensor | None) -> Tensor:
        if images.shape[-2:] == (1, 1):
            return torch.zeros_like(images[:, 0], dtype=torch.int64)
        if self.nodes == "pixels":
            return self._cut_pixels(images)
        nodes, weights = self._graph(images, cells, filters)
        spare = None if self.affinity == "colour" else 8
        _, vectors = dense_eigenvectors(weights, min(self.regions, nodes.grid.nodes), self.seed, spare=spare)
        neighbours = touching(nodes.partition.ids, nodes.grid)
        return nodes.paint(self._label(vectors, nodes.colour, neighbours, nodes.pixels))

    def _graph(self, images: Tensor, cells: Tensor | None, filters: Tensor | None) -> tuple[Nodes, Tensor]:
        """The images' superpixels, and the ``(B, N, N)`` weights between them."""
        nodes = find_nodes(images, self.superpixels, self.compactness)
        if self.affinity == "colour":
            planes = nodes.colour.mT.unflatten(2, (nodes.grid.rows, nodes.grid.columns))
            scale = (self.contrast * typical_contrast(planes)).clamp_min(0.25)
            return nodes, superpixel_affinity(nodes.colour, nodes.centre, nodes.area, scale, self.reach)
        if cells is not None:
            features, scales = nodes.sample(cells), _BACKBONE_SCALES
        elif self.revision == 1:  # that of the file formats 1 to 3
            features, scales = nodes.wavelet_texture(), _TEXTURE_SCALES
        else:
            if filters is None:
                filters = run_filters(shrink_to_luv(images, *images.shape[2:]))
            features, scales = nodes.average(filters), _TEXTURE_SCALES
        return nodes, feature_affinity(features, nodes.colour, nodes.centre, nodes.area, scales, self.reach)

    @full_precision
    @torch.no_grad()
    def eigenvectors(self, images: Tensor, count: int, cells: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The ``(B, count)`` leading eigenvalues of the superpixels' graph, and their vectors as pictures."""
        nodes, weights = self._graph(images, cells, None)
        values, vectors = dense_eigenvectors(weights, min(count, nodes.grid.nodes), self.seed)
        return values, torch.stack([nodes.paint(each) for each in vectors.unbind(1)], 1)

    def _cut_pixels(self, images: Tensor) -> Tensor:
        height, width = bounded_size(images.shape[-2], images.shape[-1], _PIXEL_GRAPH_LIMIT)
        luv = shrink_to_luv(images, height, width)
        graph, _, vectors = self._pixel_spectrum(luv)
        colour = luv.flatten(2).mT
        neighbours = pixel_neighbours(len(luv), height, width, luv.device)
        vectors = graph.unflatten(vectors).flatten(2)
        area = torch.ones_like(colour[..., 0])
        return self._label(vectors, colour, neighbours, area).view(-1, height, width)

    def _pixel_spectrum(self, luv: Tensor) -> tuple[PixelGraph, Tensor, Tensor]:
        """The pixel graph and its leading eigenpairs, refined from those of its sum over superpixels."""
        height, width = luv.shape[-2:]
        graph = PixelGraph(luv, max(1, round(self.reach)), self.contrast)
        grid = Grid.plan(height, width, max(2 * self.superpixels, 4 * self.regions))
        superpixels = slic(enlarge(luv, *grid.size), grid, self.compactness)
        groups = graph.flatten(enlarge(superpixels, height, width))
        block = min(self.regions + 6, grid.nodes)
        _, coarse = dense_eigenvectors(graph.coarsen(groups, grid.nodes), block, self.seed)
        start = coarse.gather(2, groups[:, None].expand(-1, block, -1))
        # A little noise lets modes grow that lie inside one superpixel.
        start += 0.1 * start.std(2, keepdim=True) * Draws(self.seed, luv.device).normal(*start.shape[1:])
        return graph, *pixel_eigenvectors(graph, start, min(self.regions, block))

    def _label(self, vectors: Tensor, colour: Tensor, neighbours: Tensor, area: Tensor) -> Tensor:
        contrast = neighbour_contrast(colour, neighbours)
        varied = contrast.flatten(1).amax(1, keepdim=True) > 0.05  # a flat image has nothing to cut
        labels = discretize(vectors, exact_ties=self.revision > 1) * varied
        return keep_largest(labels, neighbours, contrast, area, self.regions)


def default_cut(seed: int = 0, regions: int | None = None) -> NCut:
    """The segmenter that new models get unless they name one."""
    return NCut(regions or DEFAULT_REGIONS, affinity="features", seed=seed)
