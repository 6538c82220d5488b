"""Training inputs as bags: in memory if they are few, and otherwise left in their files."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchmil.bags import Bags
from torchmil.bags.disk import DiskBags
from torchmil.bags.statistics import are_large
from torchmil.errors import InputError, OnError, listing, reraise
from torchmil.extraction import Extractor
from torchmil.inputs.bags import FeatureFiles
from torchmil.inputs.base import Inputs
from torchmil.inputs.cohorts import MergedBags
from torchmil.inputs.opening import as_inputs
from torchmil.inputs.shards import Shards
from torchmil.io.bags.on_disk import open_feature_files, open_shards
from torchmil.learners.core.base import Learner
from torchmil.runtime import MIB
from torchmil.runtime.progress import Progress

IN_MEMORY = 256 * MIB  # of slides. Small bags get four times that, since they are slow to gather from files


class Stored(NamedTuple):
    """The positions of the inputs that could be read, and their bags."""

    positions: list[int]
    bags: Bags | DiskBags

    def in_memory(self) -> Bags:
        return self.bags if isinstance(self.bags, Bags) else self.bags.read_bags(slice(None))


def open_store(
    inputs: Inputs,
    extractor: Extractor | None,
    positions: Sequence[int],
    on_error: OnError | None,
    progress: Progress,
) -> Stored:
    """As ``inputs.load``, for rising positions."""
    if 2 * sum(path.stat().st_size for path in _files(inputs) if path.is_file()) <= IN_MEMORY:
        batch = inputs.load(extractor, positions, on_error, progress)
        return Stored(batch.positions, batch.bags)
    kept, bags = _on_disk(inputs, extractor, positions, on_error or reraise, progress)
    size = int(bags.host_sizes.sum()) * bags.width * bags.dtypes["instances"].itemsize
    few = kept and size <= IN_MEMORY * (1 if are_large(bags.host_sizes) else 4)
    return Stored(kept, bags.read_bags(slice(None)) if few else bags)


def _files(inputs: Inputs) -> Sequence[Path]:
    """The files that hold the inputs' bags, if any do."""
    if isinstance(inputs, MergedBags):
        return _files(inputs.source)
    if isinstance(inputs, Shards):
        return [inputs.folder.folder / file for file in inputs.folder.shards]
    return inputs.files if isinstance(inputs, FeatureFiles) else ()


def _on_disk(
    inputs: Inputs, extractor: Extractor | None, positions: Sequence[int], failed: OnError, progress: Progress
) -> tuple[list[int], DiskBags]:
    if isinstance(inputs, MergedBags):
        return _merged(inputs, extractor, positions, failed, progress)
    if isinstance(inputs, Shards):
        kept = [i for i in positions if i < len(inputs.folder.names)]
        # This reads no shard. It checks the extractor, and reports what could not be extracted.
        inputs.load(extractor, positions[len(kept) :], failed, False)
        return kept, open_shards(inputs.folder, kept, progress)
    paths, names = ([each[i] for i in positions] for each in (inputs.files, inputs.names))
    read, bags = open_feature_files(paths, names, lambda i, error: failed(positions[i], error), progress)  # type: ignore[arg-type]
    return [positions[i] for i in read], bags


def _merged(
    inputs: MergedBags,
    extractor: Extractor | None,
    positions: Sequence[int],
    failed: OnError,
    progress: Progress,
) -> tuple[list[int], DiskBags]:
    errors: dict[int, InputError] = {}
    wanted = sorted(set(chain.from_iterable(inputs.members[i] for i in positions)))
    read, bags = _on_disk(inputs.source, extractor, wanted, errors.__setitem__, progress)
    place, whole = (
        {position: i for i, position in enumerate(read)},
        inputs.complete(positions, errors, failed),
    )
    members = [[place[member] for member in inputs.members[i]] for i in whole]
    return whole, bags.merge(members, [inputs.names[i] for i in whole])


def training_arguments(
    learner: Any, training: dict[str, Any], extractor: Extractor | None, terms: list[str], progress: Progress
) -> dict[str, Any]:
    """Options for a learner's ``fit``, checked before the long work, with validation images as bags."""
    options = ("validation", "callback", "checkpoint", "distributed")
    if unknown := set(training) - {*options, "patience"}:
        raise TypeError(f"fit() got unexpected keyword arguments: {listing(sorted(unknown))}")
    if isinstance(learner, Learner):
        learner.check_training(**{name: bool(training.get(name)) for name in options})
    if training.get("validation") is None:
        return dict(training)
    return training | {"validation": _open_validation(training["validation"], extractor, terms, progress)}


def _open_validation(
    validation: Any, extractor: Extractor | None, terms: list[str], progress: Progress
) -> tuple[Bags | DiskBags, np.ndarray] | float:
    """A pair of images and their terms as a learner takes it. A share stays as it is."""
    if isinstance(validation, float):
        return validation
    if not isinstance(validation, tuple | list) or len(validation) != 2:
        raise InputError("validation must be a pair (images, terms), or a share such as 0.2")
    inputs = as_inputs(validation[0])
    positions, labels, _ = inputs.pair(validation[1])
    matrix = labels.matrix_for(terms)
    if not (matrix == 1).any():
        raise InputError(f"validation: none of its images has any of the terms {listing(terms)}")
    return open_store(inputs, extractor, positions, None, progress).bags, matrix
