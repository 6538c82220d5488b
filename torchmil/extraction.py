"""Images to bags, streamed: decode ahead, group by shape, cut, describe."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchmil.bags import Bags
from torchmil.errors import InputError, MissingExtraError, OnError, check_count
from torchmil.features.backbones import Backbone
from torchmil.features.region_features import SOURCES, RegionFeatures
from torchmil.io.images import load_image
from torchmil.io.model_files import checksum, read_file, write_file
from torchmil.io.shards import Cut
from torchmil.registry import build, describe
from torchmil.runtime import shrinking, spans
from torchmil.segmentation.base import Segmenter

_Decoded = tuple[Tensor, tuple[int, int]]


class Batch(NamedTuple):
    """Some of the inputs as bags, with their regions and pictures if they were images."""

    positions: list[int]
    bags: Bags
    cuts: Sequence[Cut] | None = None
    pictures: Sequence[Tensor] | None = None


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
        self.device, self.batch_size = device, batch_size or (8 if device.type == "cpu" else 64)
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

    def stream(
        self, images: Any, positions: Sequence[int], on_error: OnError | None = None
    ) -> Iterator[Batch]:
        """The images at ``positions``, in order, a window at a time. The next window decodes meanwhile."""
        windows = [positions[span] for span in spans(len(positions), max(32, 2 * (self.batch_size or 1)))]
        pool = ThreadPoolExecutor(1 if self.device.type == "cpu" else 8)

        def begin(window: Sequence[int]) -> list[Future[_Decoded]]:
            # Only files go to the threads: a Dataset need not be safe to use from several.
            return [
                pool.submit(load_image, item, self.size)
                if isinstance(item, str | PathLike)
                else self._now(item, i)
                for i, item in ((i, _without_label(images[i])) for i in window)
            ]

        try:
            ahead = begin(windows[0]) if windows else []
            for number, window in enumerate(windows, 1):
                current, ahead = ahead, begin(windows[number]) if number < len(windows) else []
                decoded = {}
                for position, future in zip(window, current):
                    try:
                        decoded[position] = future.result()
                    except InputError as error:
                        if on_error is None or isinstance(error, MissingExtraError):
                            raise
                        on_error(position, error)
                if decoded:
                    yield self._extract(decoded)
        finally:
            pool.shutdown(cancel_futures=True)

    def _now(self, image: Any, position: int) -> Future[_Decoded]:
        future: Future[_Decoded] = Future()
        try:
            future.set_result(load_image(image, self.size))
        except InputError as error:
            future.set_exception(InputError(f"image {position}: {error}"))
        return future

    def _extract(self, decoded: dict[int, _Decoded]) -> Batch:
        by_shape = defaultdict(list)
        for position, (picture, _) in decoded.items():
            by_shape[picture.shape].append(position)
        order = [position for group in by_shape.values() for position in group]

        def attempt(batch_size: int) -> tuple[Bags, dict[int, Tensor]]:
            parts, regions = [], []
            for group in by_shape.values():
                for span in spans(len(group), batch_size):
                    bags, cut = self(torch.stack([decoded[i][0] for i in group[span]]).to(self.device))
                    parts.append(bags)
                    regions += cut.to(torch.uint8 if bags.host_sizes.max() <= 256 else torch.int32).cpu()
            return Bags.cat(parts), dict(zip(order, regions))

        (bags, regions), self.batch_size = shrinking(attempt, self.batch_size or 1)
        place = {position: i for i, position in enumerate(order)}
        return Batch(
            list(decoded),
            bags[np.array([place[position] for position in decoded])],
            [Cut(regions[position], size) for position, (_, size) in decoded.items()],
            [picture for picture, _ in decoded.values()],
        )


def _without_label(item: Any) -> Any:
    """A Dataset's item may be (image, label)."""
    return item[0] if isinstance(item, tuple) and item else item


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
