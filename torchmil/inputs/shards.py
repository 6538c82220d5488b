"""Bags that ``torchmil extract`` made earlier."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

from torchmil.core.errors import InputError, OnError
from torchmil.core.layouts import Layout, RegionMap, Tiles
from torchmil.core.origin import differences
from torchmil.core.progress import Progress
from torchmil.extraction.extractor import Extractor
from torchmil.extraction.stages import Stages, describe, fingerprint, go_on_as, origin_of, read_extractor
from torchmil.extraction.streaming import stream
from torchmil.extraction.views import Batch, View
from torchmil.inputs import base
from torchmil.io.bags.reading import Gathered, open_shards
from torchmil.io.bags.shards import EXTRACTOR_FILE, ShardFolder, is_shard_folder
from torchmil.io.images.pixels import PixelScale
from torchmil.io.slides.opening import open_slide


class Shards(base.Inputs):
    """A folder of shards. The inputs that could not be extracted come last, and fail again."""

    recognises = staticmethod(is_shard_folder)

    def __init__(self, folder: Path) -> None:
        self.folder = ShardFolder(folder)
        self.where = folder
        self.names = self.folder.names + self.folder.unreadable
        if all(len(names) == 1 for names in self.folder.shards.values()):  # as slides are stored
            self.most_per_block = 1

    @cached_property
    def extractor(self) -> Extractor:  # type: ignore[override]
        return read_extractor(self.folder.folder / EXTRACTOR_FILE).extractor

    @property
    def has_regions(self) -> bool:  # type: ignore[override]
        return self.extractor.tiling is None

    def has_places(self) -> bool:
        return True

    def has_pictures(self) -> bool:
        paths = [self.folder.paths.get(name) for name in self.folder.names]
        return all(path is not None and path.is_file() for path in paths)

    def new_extractor(self, stages: Stages, positions: Sequence[int]) -> Extractor:
        """The stored one. Stages that were named must be the same."""
        stored = self.extractor
        asked = stages._replace(
            segmenter=stages.segmenter or stored.segmenter,
            features=stored.features if stages.features == "classic" else stages.features,
            size=stored.size,
            tiling=stored.tiling and (stages.tiling or stored.tiling),
            stain=stages.stain or stored.stain,
        ).build()
        go_on_as(asked, describe(stored))
        if any(getattr(each, "settings", {}).get("follows_image") for each in stored.features.modules()):
            asked.adapt_to_images()
        asked.scale = stored.scale.told(stages.bits)
        if how := differences(origin_of(stored), origin_of(asked), exact=True).harmful:
            raise InputError(f"{self.where}: extracted with {how} as you ask for; leave out {how.options}")
        return asked

    def through(self, extractor: Any, progress: Progress) -> Self:
        # The same extractor may be described in other words, and so with another fingerprint.
        unlike = extractor is not None and fingerprint(extractor) != self.folder.fingerprint
        if unlike and (
            how := differences(origin_of(self.extractor), origin_of(extractor), exact=True).harmful
        ):
            on_colour = "segmenter" in how.keys and getattr(extractor.segmenter, "affinity", None) == "colour"
            options = "`affinity='colour'`" if on_colour else how.options
            raise InputError(
                f"{self.where}: extracted with {how} as the model's training inputs were; give the pictures "
                f"themselves, or extract them as those were ({options})"
            )
        if extractor is not None:
            self._check_scale(extractor.scale)
        return super().through(extractor, progress)

    def _check_scale(self, scale: PixelScale) -> None:
        for mpp in self.extractor.scale.mpp or ():
            if (wanted := scale.nearest_mpp(mpp)) != mpp:
                raise InputError(
                    f"{self.where}: has images at {mpp:.3g} microns per pixel, and the model works at "
                    f"{wanted:.3g}; give the pictures themselves, which are then resampled"
                )

    def read(self, positions: Sequence[int], on_error: OnError) -> Iterator[Batch]:
        extracted = self._extracted(positions, on_error)
        remaining = iter(extracted)
        for file, rows in self.folder.rows(extracted).items():
            bags, layouts = self.folder.read(file)
            yield Batch(
                [next(remaining) for _ in rows],
                bags[rows],
                [self._view(self.folder.shards[file][row], layouts[row]) for row in rows],
            )

    def _view(self, name: str, layout: Layout | None) -> View:
        if isinstance(layout, RegionMap) and name in self.folder.paths:
            return View(
                layout, look_again=partial(_look_again, self.extractor, self.folder.paths[name], layout)
            )
        return View(_with_bounds(layout))

    def gather(
        self, positions: Sequence[int], on_error: OnError, sample: base.Sample | None = None
    ) -> Gathered:
        return open_shards(self.folder, self._extracted(positions, on_error), base.IN_MEMORY, self.progress)

    def _extracted(self, positions: Sequence[int], on_error: OnError) -> list[int]:
        """The positions that have a bag, rising. The others are reported."""
        count = len(self.folder.names)
        for position in positions:
            if position >= count:
                name = self.names[position]
                cause = self.folder.causes.get(name, "run torchmil extract again to see why")
                on_error(position, InputError(f"{self.where}: {name!r} could not be extracted: {cause}"))
        return sorted(position for position in positions if position < count)


def _look_again(extractor: Extractor, path: Path, layout: RegionMap) -> View | None:
    """The view of a bag's image, unless that has gone or now has another size."""
    with suppress(InputError):
        ((batch,),) = stream(extractor, [path], [[0]])
        (view,) = batch.views
        if isinstance(view.layout, RegionMap) and view.layout.ids.shape == layout.ids.shape:
            return view
    return None


def _with_bounds(layout: Layout | None) -> Layout | None:
    """If a shard does not record how its slide was opened, QuPath's origin is read from the slide."""
    if isinstance(layout, Tiles) and layout.slide and not layout.opening:
        with suppress(InputError), open_slide(layout.slide, srgb=False) as slide:
            return replace(layout, geometry=replace(layout.geometry, bounds=slide.geometry.bounds))
    return layout
