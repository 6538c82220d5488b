"""Choose among the images and the focal planes that one TIFF file can hold."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from torchmil.errors import InputError

_COMPANION = re.compile(r"\b(label|macro|thumbnail|overview|preview)\b", re.IGNORECASE)
_OVERVIEW = 3  # an image that is this many times coarser than the scan only shows where the scan lies


class Scene(NamedTuple):
    """One of tifffile's series, and the microns per pixel across and down that the file states for it."""

    series: Any
    resolution: tuple[float, float] | None

    @property
    def mpp(self) -> float:
        return self.resolution[0] if self.resolution else math.inf

    def __str__(self) -> str:
        page = self.series.keyframe
        return f"{page.imagewidth}x{page.imagelength} {self.series.name}".strip()


def choose_scene(scenes: Sequence[Scene], number: int | None) -> Scene:
    """The scene with that number, or else the only one that is a scan of its own."""
    listed = ", ".join(f"{i} is {scene}" for i, scene in enumerate(scenes[:12]))
    if number is not None:
        if number >= len(scenes):
            raise InputError(f"has no image {number} for `scene`; {listed}")
        return scenes[number]
    scans = [each for each in scenes if not _COMPANION.search(each.series.name.replace("_", " "))] or scenes
    main = max(scans, key=lambda each: each.series.keyframe.size)
    if main.series.kind == "ome":
        main = min(main, *scans, key=lambda each: each.mpp)
    if not all(each is main or _accompanies(each, main) for each in scans):
        raise InputError(f"holds several images ({listed}); choose one with `scene`, or export each alone")
    return main


def _accompanies(other: Scene, main: Scene) -> bool:
    """Whether an image without a telling name is only a coarser level of the scan, or its overview."""
    page = other.series.keyframe
    same_shape = is_level_of(page, main.series.keyframe)
    if other.series.kind != "ome":  # only OME states a trustworthy resolution for each image
        return same_shape or not page.is_tiled
    coarser = other.mpp / main.mpp
    return coarser >= _OVERVIEW or (same_shape and coarser > 1.4)


def is_level_of(page: Any, finer: Any) -> bool:
    """Whether a page has the shape of another at a smaller size."""
    ratio = finer.imagewidth / page.imagewidth
    return bool(ratio > 1.4 and abs(finer.imagelength / ratio - page.imagelength) <= 2)


def plane_count(series: Any) -> int:
    """How many pictures a series stacks, such as focal planes or times."""
    return math.prod(length for axis, length in zip(series.axes, series.shape) if axis not in "YXSC")


def plane_pages(series: Any, plane: int | None) -> list[Any]:
    """The pages that hold the channels of one plane, at one level."""
    count = plane_count(series)
    if plane is None and count > 1:
        raise InputError(
            f"holds {count} focal planes or times; choose one with `plane`, from 0 to {count - 1}"
        )
    if (plane or 0) >= count:
        raise InputError(f"has no plane {plane} for `plane`, but only {count}, counted from 0")
    pages = [page.aspage() for page in series.pages]
    if count == 1:
        return pages
    axes = series.axes[: -len(series.keyframe.axes)]  # those that run across pages
    numbers = np.arange(len(pages)).reshape(series.shape[: len(axes)])
    if "C" in axes:
        numbers = np.moveaxis(numbers, axes.index("C"), -1)
    return [pages[i] for i in numbers.reshape(count, -1)[plane or 0]]
