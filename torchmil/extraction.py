"""Images to bags, streamed: decode ahead, group by shape, cut, describe."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchmil.bags import Bags
from torchmil.errors import InputError, OnError, check_count
from torchmil.features.backbones import Backbone
from torchmil.features.region_features import SOURCES, RegionFeatures
from torchmil.io.images import Picture
from torchmil.io.model_files import checksum, read_file, write_file
from torchmil.io.shards import Cut
from torchmil.prefetch import Window, prefetch
from torchmil.registry import build, describe
from torchmil.runtime import shrinking, spans
from torchmil.segmentation.base import Segmenter


class Batch(NamedTuple):
    """Some of the inputs as bags, with their regions and pictures if they were images."""

    positions: list[int]
    bags: Bags
    cuts: Sequence[Cut] | None = None
    pictures: Sequence[Picture] | None = None


class Extractor(nn.Module):
    """A segmenter, region features and a working size: all that decides what bag an image becomes."""

    def __init__(self, segmenter: Any, features: Any, size: int) -> None:
        super().__init__()
        check_count("size", size)
        if isinstance(segmenter, type) or not callable(segmenter):
            raise InputError(f"segmenter must be a module such as NCut(), got {segmenter!r}")
        self.segmenter, self.size = copy.deepcopy(segmenter), size
        features = copy.deepcopy(features)
        self.features = features if _makes_bags(features) else RegionFeatures(features)
        self.device = torch.device("cpu")
        self.batch_size: int | None = None
        self.eval()

    def place(self, device: torch.device, batch_size: int | None) -> "Extractor":
        """Move to a device. Small batches suit a CPU's caches, and large ones a GPU."""
        check_count("batch_size", batch_size, optional=True)
        self.device, self.batch_size = (
            device,
            batch_size or (max(16, torch.get_num_threads()) if device.type == "cpu" else 64),
        )
        return self.to(device)

    def description(self) -> dict[str, Any]:
        """Every setting, resolved: no preset's name and no implied default."""
        features: Any = {"own": type(self.features).__name__}
        if type(self.features) is RegionFeatures:
            features = [
                s
                if isinstance(s, str)
                else {"backbone": s.settings}
                if type(s) is Backbone
                else {"own": type(s).__name__}
                for s in self.features.sources
            ]
        return {"segmenter": describe(self.segmenter), "features": features, "size": self.size}

    def fingerprint(self) -> str:
        """Equal for two extractors exactly when their settings and their weights are."""
        return checksum(self.description(), self.state_dict())

    @classmethod
    def restore(
        cls, description: dict[str, Any], state: dict[str, Tensor], segmenter: Any, features: Any
    ) -> "Extractor":
        """From a file. ``segmenter`` and ``features`` stand in for the user's own modules, if any."""
        if "own" not in description["segmenter"] or segmenter is None:
            segmenter = build(description["segmenter"])
        extractor = cls(segmenter, _restore_features(description["features"], features), description["size"])
        extractor.load_state_dict(state)
        return extractor

    def write(self, path: Path) -> None:
        """Save beside the shards that it makes."""
        write_file(path, "extractor", {"extractor": self.description()}, self.state_dict())

    @classmethod
    def read(cls, path: Path) -> "Extractor":
        record, state = read_file(path, "extractor")
        return cls.restore(record["extractor"], state, None, None)

    @torch.no_grad()
    def forward(self, images: Tensor) -> tuple[Bags, Tensor]:
        regions = self.segmenter(images)
        if not isinstance(self.segmenter, Segmenter):
            regions = _renumber(regions, images)
        return self.features(images, regions), regions

    @property
    def window(self) -> int:
        """How many images to decode at a time: enough that those of one shape fill batches."""
        return max(32, 2 * (self.batch_size or 1))

    def stream(
        self, images: Any, blocks: Iterable[Sequence[int]], on_error: OnError | None = None
    ) -> Iterator[list[Batch]]:
        """The batches of each block of positions. Decoding runs ahead, from one block into the next."""
        step = self.window
        ahead, behind = tee([block[span] for span in spans(len(block), step)] for block in blocks)
        with closing(
            prefetch(images, chain.from_iterable(ahead), self.size, self.device, on_error)
        ) as windows:
            for block in behind:
                yield [self._extract(window) for window in islice(windows, len(block)) if window.stacks]

    def _extract(self, window: Window) -> Batch:
        order = [position for group, _ in window.stacks for position in group]

        def attempt(batch_size: int) -> tuple[Bags, dict[int, Tensor]]:
            parts, regions = [], []
            for _, pixels in window.stacks:
                for batch in pixels.tensor_split(-(-len(pixels) // batch_size)):
                    bags, cut = self(batch)
                    parts.append(bags)
                    regions += cut.to(torch.uint8 if bags.host_sizes.max() <= 256 else torch.int32).cpu()
            return Bags.cat(parts), dict(zip(order, regions))

        (bags, regions), self.batch_size = shrinking(attempt, self.batch_size or 1)
        place = {position: i for i, position in enumerate(order)}
        return Batch(
            list(window.originals),
            bags[np.array([place[position] for position in window.originals])],
            [Cut(regions[position], size) for position, (size, _) in window.originals.items()],
            [picture for _, picture in window.originals.values()],
        )


def _makes_bags(features: Any) -> bool:
    """Whether this is a whole stage, (images, regions) -> Bags, rather than a spec or a feature map."""
    if not isinstance(features, nn.Module):
        return False
    code = getattr(features.forward, "__code__", None)
    required = code.co_argcount - len(features.forward.__defaults__ or ()) if code else 0
    return required == 3


def _renumber(regions: Any, images: Tensor) -> Tensor:
    """A user's segmenter may start at 1, or leave gaps."""
    regions = torch.as_tensor(regions, device=images.device)
    if regions.shape != images[:, 0].shape:
        raise InputError(
            f"the segmenter must return the shape {tuple(images[:, 0].shape)}, got {tuple(regions.shape)}"
        )
    return torch.stack([image.unique(return_inverse=True)[1] for image in regions])


def _restore_features(saved: Any, given: Any) -> Any:
    if isinstance(saved, dict):
        return build(saved) if given is None else given
    if isinstance(given, RegionFeatures):
        given = given.sources
    candidates = given if isinstance(given, list | tuple) else [given]
    own = [module for module in candidates if isinstance(module, nn.Module) and type(module) is not Backbone]
    sources: list[str | nn.Module] = []
    for source in saved:
        if isinstance(source, str):
            if source not in SOURCES:
                raise InputError(
                    f"names a feature source, {source!r}, that this version of torchmil does not have"
                )
            sources.append(source)
        elif "backbone" in source:
            sources.append(Backbone.rebuild(source["backbone"]))
        else:
            sources.append(own.pop(0) if own else build(source))
    return sources
