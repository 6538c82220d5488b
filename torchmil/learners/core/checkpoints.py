"""A file from which a fit that was killed goes on."""

import time
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmil.bags import Bags, BagStore
from torchmil.decisions.familiarity import signatures
from torchmil.errors import InputError
from torchmil.identity import Origin, differences
from torchmil.io.atomic import PathLike, check_writable
from torchmil.io.model_files import Record, checksum, read_file, write_file
from torchmil.learners.core.scaling import ScaledBags

_COST = 0.05  # the most of a fit's time that goes to writing
_NUMBERS = ("training", "validation")  # the facts of a run's origin that are tensors


class Saved(NamedTuple):
    """One training run, as far as it has come."""

    record: Record
    tensors: dict[str, Tensor]


def run_origin(
    settings: str, data: ScaledBags, y: Tensor, validation: tuple[BagStore, np.ndarray] | None
) -> Origin:
    """What a training run is made from. Each bag counts by its content and its place, and not by its name."""
    labels = {"y": y.nan_to_num(-1)}
    held_out = torch.zeros(0, dtype=torch.float64, device="cpu")
    if validation is not None:
        labels["validation"] = torch.from_numpy(np.nan_to_num(validation[1], nan=-1).copy())
        held_out = _content(ScaledBags(validation[0], data.centre, data.factor, data.budget))
    return {
        "learner": settings,
        "labels": checksum({}, labels),
        "training": _content(data),
        "validation": held_out,
    }


def _content(bags: ScaledBags) -> Tensor:
    """A few numbers for each bag, and the scaling that they were taken at."""
    means = Bags.from_packed(bags.means(), np.ones(len(bags), dtype=np.int64))
    parts = signatures(means).flatten(), torch.from_numpy(bags.sizes), bags.centre * bags.factor, bags.factor
    return torch.cat([part.to("cpu", torch.float64) for part in parts])


def _key(origin: Origin) -> str:
    """What tells one fit's runs apart. Their bags are compared later, since those allow for rounding."""
    return checksum({name: origin[name] for name in ("learner", "labels")}, {})[:16]


class Checkpoint:
    """Keeps every training run of one fit, since an ensemble makes several, under a digest of its settings.

    Args:
        path: the file. If it exists, it must be a checkpoint.
        after: the seconds before the first write, so that a short fit makes none.

    Attributes:
        resumed: whether the fit went on from what the file held.
    """

    def __init__(self, path: PathLike, after: float = 0.0) -> None:
        self.path, self.resumed, self._due = Path(path), False, time.monotonic() + after
        self._runs: dict[str, Saved] = {}
        check_writable(self.path)
        if self.path.exists():
            try:
                record, tensors = read_file(self.path, "checkpoint")
            except InputError as error:
                raise InputError(f"{error}. Remove it, or name another file as the checkpoint") from error
            for key, run in record["runs"].items():
                own = {name[len(key) :]: value for name, value in tensors.items() if name.startswith(key)}
                self._runs[key] = Saved(run, own)
        self._unchecked = bool(self._runs)

    def find(self, origin: Origin) -> Saved | None:
        """The run that has this origin. A file that was made from something else gets a warning."""
        key = _key(origin)
        first = self._unchecked
        self._unchecked = False
        if key not in self._runs and not first:
            return None
        saved = self._runs.get(key) or next(iter(self._runs.values()))
        recorded = saved.record["origin"] | {name: saved.tensors.get(name) for name in _NUMBERS}
        how = differences(recorded, origin)
        if how or key not in self._runs:
            warnings.warn(f"{self.path}: was made with {how}; starting afresh", stacklevel=2)
            self._runs.clear()
            return None
        self.resumed |= first
        return saved

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._due

    def keep(self, origin: Origin, saved: Saved) -> None:
        """Remember a run, and write the file if that is due."""
        tensors = {name: value.detach().to("cpu", copy=True) for name, value in saved.tensors.items()}
        tensors |= {name: origin[name] for name in _NUMBERS}
        words = {name: value for name, value in origin.items() if name not in _NUMBERS}
        self._runs[_key(origin)] = Saved(saved.record | {"origin": words}, tensors)
        if self.due:
            start = time.monotonic()
            write_file(
                self.path,
                "checkpoint",
                {"runs": {key: run.record for key, run in self._runs.items()}},
                {key + name: value for key, run in self._runs.items() for name, value in run.tensors.items()},
            )
            self._due = start + (time.monotonic() - start) / _COST

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
