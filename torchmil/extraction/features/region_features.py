"""Describe every region of a batch of images."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchmil.core.bags import Bags
from torchmil.core.devices import full_precision, upload
from torchmil.core.errors import InputError
from torchmil.core.memory import images_per_chunk, spans
from torchmil.extraction.features import descriptors
from torchmil.extraction.features.backbones import LIBRARIES, Backbone
from torchmil.extraction.features.descriptors import RegionMaps
from torchmil.extraction.features.glass import content_shares
from torchmil.functional import check_images
from torchmil.kernels.color import unit_rgb
from torchmil.kernels.regions import Partition, pool, region_bands

Features = str | Path | nn.Module | Sequence[str | Path | nn.Module]
"""A `RegionFeatures`, or anything that one takes."""

# Model files refer to sources by name, so what a name computes never changes: a variant gets a new name.
# The flag marks sources whose columns share one unit.
SOURCES: dict[str, tuple[Callable[[RegionMaps], Tensor], bool]] = {
    "hsv_histogram": (descriptors.hsv_histogram, True),
    "rgb_histogram": (descriptors.rgb_histogram, True),
    "luv_histogram": (descriptors.luv_histogram, True),
    "color_moments": (descriptors.color_moments, False),
    "correlogram": (descriptors.correlogram, True),
    "pyramid_wavelet": (descriptors.pyramid_wavelet, False),
    "tree_wavelet": (descriptors.tree_wavelet, False),
    "edge_histogram": (descriptors.edge_histogram, True),
    "inertia": (descriptors.inertia, False),
    "size": (descriptors.size, False),
    "position": (descriptors.position, False),
    "dwt": (descriptors.dwt, False),
    "sift": (descriptors.sift, True),
    "sift_keypoints": (descriptors.sift_keypoints, True),
    "lbp": (descriptors.lbp, True),
}
PRESETS = {
    "pool": list(SOURCES)[:11],
    "classic": [
        "hsv_histogram",
        "rgb_histogram",
        "color_moments",
        "tree_wavelet",
        "edge_histogram",
        "position",
        "sift",
        "lbp",
    ],
}


class RegionFeatures(nn.Module):
    """``(images (B, 3, H, W), regions (B, H, W)) -> Bags``, with one instance per region, in order.

    The bags' ``areas`` leave out the bare glass of stained sections.

    Args:
        spec: a source's name, a preset ("classic", "pool"), a backbone ("timm:NAME", "hf:NAME",
            "torchvision:NAME" or a local folder), a module, or a list of these. A module takes
            float images in 0..1 and returns a ``(B, C, h, w)`` map; gradients reach it.
        memory_budget: bytes of working memory, which sets how many images go at once.

    >>> regions = torch.arange(2).repeat_interleave(8).expand(1, 16, 16)
    >>> RegionFeatures(["dwt", "size"])(torch.rand(1, 3, 16, 16), regions).sources
    {'dwt': range(0, 9), 'size': range(9, 10)}
    """

    def __init__(self, spec: Features = "classic", *, memory_budget: int | None = None) -> None:
        super().__init__()
        self.memory_budget = memory_budget
        self.names: list[str] = []
        self.networks = nn.ModuleDict()  # by position among the sources
        single = isinstance(spec, str | Path | nn.Module) or not isinstance(spec, Sequence)
        for item in [spec] if single else spec:  # type: ignore[union-attr]
            for source in expand(item) if isinstance(item, str) else [item]:
                self._add(source)
        if not self.names:
            raise InputError("features must name at least one source")

    def _add(self, source: Any) -> None:
        if isinstance(source, str) and source in SOURCES:
            if source not in self.names:
                self.names.append(source)
            return
        if isinstance(source, str | Path) and (
            str(source).partition(":")[0] in LIBRARIES or Path(source).is_dir()
        ):
            source = Backbone.fetch(str(source))
        if not isinstance(source, nn.Module):
            raise InputError(
                f"unknown features {source!r}: use {', '.join([*PRESETS, *SOURCES])}, "
                "timm:NAME, hf:NAME, torchvision:NAME, a model's folder or a module"
            )
        name = source.settings["name"] if isinstance(source, Backbone) else type(source).__name__
        self.networks[str(len(self.names))] = source
        self.names.append(f"{name}_{len(self.names)}" if name in self.names or name in SOURCES else name)

    @property
    def sources(self) -> list[str | nn.Module]:
        """The resolved sources in column order: built-in ones by name, networks as modules."""
        networks = dict(self.networks.items())
        return [networks.get(str(i), name) for i, name in enumerate(self.names)]

    def network_maps(self, images: Tensor) -> dict[str, Tensor]:
        """Each network's ``(B, C, h, w)`` map of the images, by the source's name."""
        rgb = unit_rgb(images).float() if len(self.networks) else images
        return {self.names[int(i)]: _run(network, rgb) for i, network in self.networks.items()}

    def forward(
        self,
        images: Tensor,
        regions: Tensor,
        cells: Mapping[str, Tensor] | None = None,
        *,
        luv: Tensor | None = None,
        extents: Tensor | None = None,
    ) -> Bags:
        """``cells`` and ``luv`` are the images' `network_maps` and colours, if you have them already.

        For padded images, ``extents`` are their own ``(B, 2)`` heights and widths. No region holds padding.
        """
        check_images(images)
        if regions.shape != images[:, 0].shape or regions.is_floating_point():
            raise InputError(
                f"regions must be integers of shape {tuple(images[:, 0].shape)}, "
                f"got {regions.dtype} of shape {tuple(regions.shape)}"
            )
        regions = regions.to(images.device, torch.int64).contiguous()
        lowest, highest = torch.stack(regions.aminmax()).tolist()
        if lowest < 0:
            raise InputError(f"regions must be numbered from 0, got {lowest}")
        count = highest + 1
        per_image = regions[0].numel() * (128 + 2 * count)
        step = images_per_chunk(self.memory_budget, images.device, per_image)
        parts, areas, contents = [], [], []
        for span in spans(len(images), step):
            partition = Partition(regions[span], count, None if extents is None else extents[span])
            maps = RegionMaps(images[span], partition, None if luv is None else luv[span])
            found = (
                self.network_maps(maps.images) if cells is None else {k: v[span] for k, v in cells.items()}
            )
            columns = [
                pooled(found[name], partition) if name in found else _built_in(name, maps)
                for name in self.names
            ]
            parts.append(torch.cat(columns, -1)[:, :count])
            areas.append(region_bands(partition)[:, :count] / partition.extents.prod(1)[:, None, None])
            contents.append(content_shares(maps.images, partition)[:, :count])
        shares = torch.cat(areas)
        present = np.array(shares.sum(-1).tolist()) > 0  # sizes the output
        rows = upload(np.flatnonzero(present), images.device)
        edges = np.cumsum([0, *(column.shape[-1] for column in columns)]).tolist()
        return Bags.from_packed(
            torch.cat(parts).flatten(0, 1).index_select(0, rows),
            present.sum(1),
            areas=(shares * torch.cat(contents)).flatten(0, 1).index_select(0, rows),
            sources={name: range(edges[i], edges[i + 1]) for i, name in enumerate(self.names)},
            shared_units=[name for name in self.names if name in SOURCES and SOURCES[name][1]],
        )

    def extra_repr(self) -> str:
        return repr(self.names)


def expand(spec: str) -> list[str]:
    """The sources behind a preset, or behind names joined by "+"."""
    parts = [spec] if os.path.isdir(spec) else spec.split("+")
    return [source for part in parts for source in PRESETS.get(part, [part])]


def _run(network: nn.Module, rgb: Tensor) -> Tensor:
    cells = network(rgb)  # under the caller's autocast
    if not isinstance(cells, Tensor) or cells.ndim != 4 or cells.shape[0] != rgb.shape[0]:
        found = tuple(cells.shape) if isinstance(cells, Tensor) else type(cells).__name__
        raise InputError(f"{type(network).__name__} must return a (B, C, h, w) feature map, got {found}")
    return cells


@full_precision
def _built_in(name: str, maps: RegionMaps) -> Tensor:
    return SOURCES[name][0](maps)


@full_precision
def pooled(cells: Tensor, regions: Partition) -> Tensor:
    """`pool` in float32, for a network's map."""
    return pool(cells.float(), regions)
