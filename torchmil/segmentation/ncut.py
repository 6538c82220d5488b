"""Normalized Cut (Shi and Malik)."""

from typing import Any, Literal

import torch
from torch import Tensor

from torchmil.bags.layouts import enlarge
from torchmil.errors import check_choice, check_count, check_positive
from torchmil.kernels.regions import Partition, region_moments, region_shapes
from torchmil.kernels.superpixels import Grid, slic, touching
from torchmil.runtime import Draws
from torchmil.segmentation.affinity import (
    PixelGraph,
    neighbour_contrast,
    superpixel_affinity,
    typical_contrast,
)
from torchmil.segmentation.base import Segmenter, bounded_size, shrink_to_luv
from torchmil.segmentation.connectivity import keep_largest, pixel_neighbours
from torchmil.segmentation.discretize import discretize
from torchmil.segmentation.eigensolvers import dense_eigenvectors, pixel_eigenvectors

_PIXEL_GRAPH_LIMIT = 32768


class NCut(Segmenter):
    """Cut each image into at most ``regions`` connected regions, numbered from the largest.

    Args:
        regions: how many regions to aim for. Flat and tiny images give fewer.
        nodes: "superpixels", or "pixels" for the original graph, which is far slower. The pixel
            graph works on a copy of at most 32,768 pixels.
        superpixels: about how many superpixels to make, at most 8,192.
        compactness: SLIC's weight of position against colour.
        contrast: the colour distance at which affinity falls to 1/e, as a multiple of the median
            distance between adjacent nodes. By default 0.33 for superpixels and 2 for pixels.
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
        check_count("superpixels", superpixels)
        check_count("seed", seed, 0)
        check_positive("compactness", compactness)
        check_positive("contrast", contrast, optional=True)
        check_positive("reach", reach, optional=True)
        self.regions, self.nodes, self.superpixels = int(regions), nodes, min(int(superpixels), 8192)
        self.compactness, self.seed, self.memory_budget = compactness, seed, memory_budget
        self.contrast = contrast or (0.33 if nodes == "superpixels" else 2.0)
        self.reach = reach or 3.0

    def settings(self) -> dict[str, Any]:
        names = ("regions", "nodes", "superpixels", "compactness", "contrast", "reach", "seed")
        return {name: getattr(self, name) for name in names}

    def _bytes_per_image(self, height: int, width: int) -> int:
        grid = Grid.plan(height, width, self.superpixels)
        total = 12 * grid.nodes**2 + 120 * grid.nodes * grid.cell**2 + 16 * height * width
        if self.nodes == "pixels":
            total += min(height * width, _PIXEL_GRAPH_LIMIT) * (400 + 80 * self.regions)
        return total

    def _segment(self, images: Tensor) -> Tensor:
        if images.shape[-2:] == (1, 1):
            return torch.zeros_like(images[:, 0], dtype=torch.int64)
        return self._cut_superpixels(images) if self.nodes == "superpixels" else self._cut_pixels(images)

    def _cut_superpixels(self, images: Tensor) -> Tensor:
        grid = Grid.plan(images.shape[-2], images.shape[-1], self.superpixels)
        luv = shrink_to_luv(images, *grid.size)
        superpixels = slic(luv, grid, self.compactness)
        nodes = Partition(superpixels, grid.nodes)
        colour, shapes = region_moments(luv, nodes)[:, :, 0], region_shapes(nodes)
        pixels, centre, area = shapes[..., 0], shapes[..., 1:] / grid.cell, shapes[..., 0] / grid.cell**2
        scale = self.contrast * typical_contrast(colour.mT.unflatten(2, (grid.rows, grid.columns)))
        weights = superpixel_affinity(colour, centre, area, scale.clamp_min(0.25), self.reach)
        _, vectors = dense_eigenvectors(weights, min(self.regions, grid.nodes), self.seed)
        regions = self._label(vectors, colour, touching(superpixels, grid), pixels)
        return regions.gather(1, superpixels.flatten(1)).view_as(superpixels)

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
        return keep_largest(discretize(vectors) * varied, neighbours, contrast, area, self.regions)
