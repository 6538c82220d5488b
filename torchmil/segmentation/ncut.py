"""Normalized Cut (Shi and Malik)."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from torchmil.bags.layouts import enlarge
from torchmil.errors import InputError, check_choice, check_count, check_positive
from torchmil.kernels.superpixels import Grid, slic, touching
from torchmil.runtime import Draws
from torchmil.segmentation.affinity import (
    PixelGraph,
    feature_affinity,
    neighbour_contrast,
    superpixel_affinity,
    typical_contrast,
)
from torchmil.segmentation.base import Segmenter, bounded_size, shrink_to_luv
from torchmil.segmentation.connectivity import keep_largest, pixel_neighbours
from torchmil.segmentation.discretize import discretize
from torchmil.segmentation.eigensolvers import dense_eigenvectors, pixel_eigenvectors
from torchmil.segmentation.nodes import Nodes, find_nodes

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

    exact_ties = True  # as in `discretize`. A model file records it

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

    def settings(self) -> dict[str, Any]:
        names = ("regions", "nodes", "superpixels", "compactness", "contrast", "reach", "seed")
        # Stored bags are named by these settings, so this one is left out while it has its default.
        later = {} if self.affinity == "colour" else {"affinity": self.affinity}
        return {name: getattr(self, name) for name in names} | later

    @property
    def reads_features(self) -> bool:
        return self.affinity == "features"

    def _bytes_per_image(self, height: int, width: int) -> int:
        grid = Grid.plan(height, width, self.superpixels)
        total = 12 * grid.nodes**2 + 120 * grid.nodes * grid.cell**2 + 16 * height * width
        if self.nodes == "pixels":
            total += min(height * width, _PIXEL_GRAPH_LIMIT) * (400 + 80 * self.regions)
        return total

    def _segment(self, images: Tensor, cells: Tensor | None = None) -> Tensor:
        if images.shape[-2:] == (1, 1):
            return torch.zeros_like(images[:, 0], dtype=torch.int64)
        return (
            self._cut_superpixels(images, cells) if self.nodes == "superpixels" else self._cut_pixels(images)
        )

    def _cut_superpixels(self, images: Tensor, cells: Tensor | None) -> Tensor:
        nodes = find_nodes(images, self.superpixels, self.compactness)
        return nodes.paint(self.cut_nodes(nodes, self.graph(nodes, cells, self.reach), [self.regions])[0])

    def graph(self, nodes: Nodes, cells: Tensor | None, reach: float) -> Tensor:
        """``(B, N, N)`` weights between superpixels. ``cells`` is a backbone's map, or None."""
        if self.affinity == "features":
            features, scales = (
                (nodes.texture(), _TEXTURE_SCALES)
                if cells is None
                else (nodes.sample(cells), _BACKBONE_SCALES)
            )
            return feature_affinity(features, nodes.colour, nodes.centre, nodes.area, scales, reach)
        planes = nodes.colour.mT.unflatten(2, (nodes.grid.rows, nodes.grid.columns))
        scale = (self.contrast * typical_contrast(planes)).clamp_min(0.25)
        return superpixel_affinity(nodes.colour, nodes.centre, nodes.area, scale, reach)

    def cut_nodes(self, nodes: Nodes, weights: Tensor, counts: Sequence[int]) -> list[Tensor]:
        """The ``(B, N)`` regions of a cut into each of ``counts``. The cuts share their eigenvectors."""
        most = min(max(counts), nodes.grid.nodes)
        spare = None if self.affinity == "colour" else 8
        _, vectors = dense_eigenvectors(weights, most, self.seed, spare=spare)
        neighbours = touching(nodes.partition.ids, nodes.grid)
        return [
            self._label(vectors[:, :count], nodes.colour, neighbours, nodes.pixels, count) for count in counts
        ]

    def _cut_pixels(self, images: Tensor) -> Tensor:
        height, width = bounded_size(images.shape[-2], images.shape[-1], _PIXEL_GRAPH_LIMIT)
        luv = shrink_to_luv(images, height, width)
        graph, _, vectors = self._pixel_spectrum(luv)
        colour = luv.flatten(2).mT
        neighbours = pixel_neighbours(len(luv), height, width, luv.device)
        vectors = graph.unflatten(vectors).flatten(2)
        area = torch.ones_like(colour[..., 0])
        return self._label(vectors, colour, neighbours, area, self.regions).view(-1, height, width)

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

    def _label(self, vectors: Tensor, colour: Tensor, neighbours: Tensor, area: Tensor, count: int) -> Tensor:
        contrast = neighbour_contrast(colour, neighbours)
        varied = contrast.flatten(1).amax(1, keepdim=True) > 0.05  # a flat image has nothing to cut
        return keep_largest(
            discretize(vectors, exact_ties=self.exact_ties) * varied, neighbours, contrast, area, count
        )


def default_cut(seed: int = 0, regions: int | None = None) -> NCut:
    """The segmenter that new models get unless they name one."""
    return NCut(regions or DEFAULT_REGIONS, affinity="features", seed=seed)
