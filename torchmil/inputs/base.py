"""What every kind of input can do."""

import copy
import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from torchmil.core.bags import Bags
from torchmil.core.devices import to_numpy
from torchmil.core.errors import InputError, OnError, reraise
from torchmil.core.memory import MIB
from torchmil.core.origin import Origin, common_origin
from torchmil.core.progress import Progress, progress_bar
from torchmil.core.types import Grade
from torchmil.extraction.extractor import Extractor
from torchmil.extraction.stages import Stages, origin_of
from torchmil.extraction.views import Batch, View
from torchmil.io.bags.reading import Gathered
from torchmil.io.files import PathLike
from torchmil.io.folders import match_names
from torchmil.io.images.pixels import PixelScale
from torchmil.io.labels import Labels, read_labels
from torchmil.io.slides.tiling import Tiling
from torchmil.tasks import as_outcome

LabelsLike = Labels | PathLike | Mapping[str, object] | Iterable[object] | ArrayLike
"""Whatever ``fit`` takes as ``terms``."""


class Labelled(NamedTuple):
    """The positions of the inputs that have labels, rising, with their labels and groups in that order."""

    positions: list[int]
    labels: Labels
    groups: np.ndarray | None

    def select(self, rows: Sequence[int] | np.ndarray) -> "Labelled":
        groups = None if self.groups is None else self.groups[rows]
        return Labelled([self.positions[row] for row in rows], self.labels.select(rows), groups)

    def only(self, positions: list[int]) -> "Labelled":
        """Those at the positions that could be read."""
        if not positions:
            raise InputError("there is no labelled input that could be read")
        return self.select(np.searchsorted(self.positions, positions))


def pair(
    names: list[str], named: bool, where: object, terms: LabelsLike, groups: ArrayLike | None, task: str
) -> Labelled:
    """As `Inputs.pair`, for the inputs of those names."""
    labels = as_labels(terms, task)
    table = labels.path or "the labels"
    groups = labels.groups(groups)
    if named and labels.named and labels.images != names:
        positions = match_names(labels.images, names, where, table)
        return Labelled(positions, labels, groups).select(np.argsort(positions))
    if len(labels) != len(names):
        raise InputError(f"got {len(names)} images but terms for {len(labels)}")
    return Labelled(list(range(len(names))), labels, groups)


def as_labels(terms: LabelsLike, task: str, grades: Sequence[Grade] | None = None) -> Labels:
    """Whatever ``fit`` takes as ``terms``. ``grades`` give the order of an ordinal outcome."""
    if isinstance(terms, str | os.PathLike):
        return read_labels(terms, task=task, grades=grades)
    if isinstance(terms, Mapping):
        return replace(as_labels(list(terms.values()), task, grades), images=list(map(str, terms)))
    terms = as_outcome(terms, task, grades)
    if isinstance(terms, Labels):
        return terms
    return Labels.from_matrix(terms) if _is_matrix(terms) else Labels.from_terms(terms)


def _is_matrix(terms: object) -> bool:
    """Whether they are a 2-D array, tensor or data frame of 1, 0 and NaN."""
    if len(getattr(terms, "shape", ())) != 2:
        return False
    values = to_numpy(terms)
    return values.dtype.kind in "biuf" and bool(np.isin(np.nan_to_num(values), (0, 1)).all())


IN_MEMORY = 256 * MIB  # training bags that are already in files stay there if they take more
_MAP_BYTES = 1024 * MIB  # for the networks' maps of a `Sample`


class Inputs:
    """Numbered inputs that come out as bags.

    `as_inputs` tells what the files are, and `tiled` whether pictures are slides. `through` then gives the
    inputs their extractor, which is a fitted model's or comes from `new_extractor`. After that, `read` and
    `gather` are the same for every kind.

    Attributes:
        names: one per input, as outputs show it.
        named: false where the names are only positions.
        where: how messages refer to the whole.
        unit: how messages refer to one input.
        labels: those that came in the same file, if any.
        files: the files that hold one input each, if that is how they came.
        has_pixels: whether the extractor has yet to turn them into bags.
        has_regions: whether the instances are regions of a picture.
        most_per_block: how many to hold in memory at a time, at most.
        extractor: what makes the bags, or made them, if that is known.
    """

    names: list[str]
    named = True
    where: object = "the inputs"
    unit = "bag"
    labels: Labels | None = None
    files: Sequence[Path] = ()
    has_pixels = False
    has_regions = False
    most_per_block = 128
    extractor: Any = None
    progress: Progress = False
    _origin: Origin | None = None

    @staticmethod
    def recognises(path: Path) -> bool:
        """For a kind whose constructor takes one path that holds all the inputs: whether this is such."""
        return False

    def __len__(self) -> int:
        return len(self.names)

    def pair(self, terms: LabelsLike, groups: ArrayLike | None = None, task: str = "auto") -> Labelled:
        """Join the inputs to their labels: by name where both sides have names, and else by position.

        If ``terms`` is the path of a table, it is read for that ``task``.
        """
        return pair(self.names, self.named, self.where, terms, groups, task)

    def tiled(self, tiling: Tiling | None) -> "Inputs":
        """With a tiling, pictures are slides. Bags stay what they are."""
        return self

    def locate(self, folder: Path | None, slide_mpp: float | None = None, **opening: Any) -> None:
        """Tell feature files where their slides are, their resolution, and `open_slide`'s other arguments."""
        flag = "`slide_mpp`" if folder is None else "`slide_folder`"
        raise InputError(f"{self.where}: {flag} does not apply, since these are not feature files; omit it")

    def new_extractor(self, stages: Stages, positions: Sequence[int]) -> Extractor | None:
        """The extractor for a new model of the inputs at some positions. None for plain bags."""
        if not self.has_pixels:
            return None
        extractor = stages.build()
        extractor.scale = self.pixel_scale(positions, extractor.size).told(stages.bits)
        extractor.adapt_to_images()
        return extractor

    def pixel_scale(self, positions: Sequence[int], size: int) -> PixelScale:
        """The scale that suits some inputs that have pixels, if they are worked on at that size."""
        raise NotImplementedError

    def through(self, extractor: Any, progress: Progress) -> Self:
        """The same inputs, ready to be read for a model that has this extractor, or none."""
        if extractor is None and self.has_pixels:
            raise InputError(
                f"this model was fitted on bags of features, so it cannot read {self.unit}s; "
                "give it bags from the same encoder, or fit a model on the pictures themselves"
            )
        ready = copy.copy(self)
        ready.progress = progress
        if extractor is not None:
            ready.extractor = extractor
            ready._origin = None  # noqa: SLF001
        return ready

    @property
    def parts(self) -> "Inputs":
        """The inputs that have pictures and maps of their own. For patients, those are their files."""
        return self

    def part_positions(self, position: int) -> list[int]:
        """The positions of one input's files among the `parts`."""
        return [position]

    def part_names(self, position: int) -> list[str]:
        return [self.parts.names[i] for i in self.part_positions(position)]

    def has_places(self) -> bool:
        """Whether the instances can be drawn: as regions, or as tiles with coordinates."""
        return self.has_pixels

    def has_pictures(self) -> bool:
        """Whether each bag is one image, whose pixels are at hand."""
        return self.has_pixels and self.has_regions

    def origin(self, position: int) -> Origin:
        """How an input's bag is made, or was made, as far as that is known."""
        if self._origin is None:
            self._origin = {} if self.extractor is None else origin_of(self.extractor)
        return self._origin

    def common_origin(self, positions: Sequence[int]) -> Origin:
        """That of most of some inputs. Others that do not agree with it are an error."""
        return common_origin({self.names[i]: self.origin(i) for i in positions})

    def read(self, positions: Sequence[int], on_error: OnError) -> Iterator[Batch]:
        """The inputs at some rising positions, in bounded batches. Those that fail go to ``on_error``."""
        raise NotImplementedError

    def read_blocks(self, blocks: Iterable[Sequence[int]], on_error: OnError) -> Iterator[list[Batch]]:
        """The batches of each block of positions. They do not depend on the other blocks."""
        return (list(self.read(block, on_error)) for block in blocks)

    def stream(self, positions: Sequence[int], on_error: OnError, action: str) -> Iterator[Batch]:
        """`read`, with a progress bar that names the ``action``."""
        with progress_bar(len(positions), action, self.progress, self.unit) as bar:
            for batch in self.read(positions, on_error):
                yield batch
                bar.update(len(batch.positions))

    def gather(self, positions: Sequence[int], on_error: OnError, sample: "Sample | None" = None) -> Gathered:
        """All the bags together, for a learner to fit. What is extracted goes to the ``sample`` too."""
        kept, parts = [], []
        for batch in self.stream(positions, on_error, "extracting"):
            kept += batch.positions
            parts.append(batch.bags)
            if sample is not None and self.has_pixels:
                sample.keep(batch)
        return Gathered(kept, Bags.cat(parts) if parts else Bags([]))


class Sample:
    """Some files with their pictures, which are kept as they are extracted, so that none is read twice.

    Args:
        files: their positions, the most wanted first. Later ones lose their maps if those take too much room.
        needs_maps: whether any picture or map will be asked for.
    """

    def __init__(self, files: Iterable[int], needs_maps: bool) -> None:
        self.ranks = {position: rank for rank, position in enumerate(files)}
        self.needs_maps = needs_maps
        self._kept: list[Batch] = []

    def keep(self, batch: Batch) -> None:
        if rows := [row for row, position in enumerate(batch.positions) if position in self.ranks]:
            bags = batch.bags if len(rows) == len(batch.positions) else batch.bags[rows]
            part = Batch([batch.positions[row] for row in rows], bags, [batch.views[row] for row in rows])
            self._kept.append(self._lightened(part))

    def batches(self, inputs: Inputs, positions: Sequence[int]) -> Iterable[Batch]:
        """At least the files at some of its positions. Bags that were never extracted are read now."""
        return self._kept if inputs.has_pixels else map(self._lightened, inputs.read(positions, reraise))

    def _lightened(self, batch: Batch) -> Batch:
        return batch._replace(views=list(map(self._light, batch.views, batch.positions)))

    def _light(self, view: View, position: int) -> View:
        if not self.needs_maps:
            return view._replace(cells=None)
        view = view.with_picture()
        size = sum(maps.nbytes for maps in (view.cells or {}).values())
        return View(view.layout) if self.ranks[position] * size > _MAP_BYTES else view


def digest_of(files: Sequence[Path]) -> str:
    """A hash of every byte of some files."""
    digests = []
    try:
        for path in files:
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    except OSError:
        return "unreadable"  # opening it will name the cause
    return " ".join(digests)
