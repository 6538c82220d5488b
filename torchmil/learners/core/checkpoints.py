"""A file from which a fit that was killed goes on."""

import time
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from torchmil.errors import InputError
from torchmil.io.atomic import PathLike, check_writable
from torchmil.io.model_files import Record, read_file, write_file

_COST = 0.05  # the most of a fit's time that goes to writing


class Saved(NamedTuple):
    """One training run, as far as it has come."""

    record: Record
    tensors: dict[str, Tensor]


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

    def find(self, key: str, centre: Tensor) -> Saved | None:
        """The run with that digest, if it was made on bags whose mean instance is ``centre``."""
        saved = self._runs.get(key)
        if saved and not torch.allclose(saved.tensors["centre"], centre.cpu(), rtol=1e-6, atol=1e-9):
            saved = None
        if self._unchecked:
            self._unchecked, self.resumed = False, saved is not None
            if saved is None:
                warnings.warn(f"{self.path}: is from other data or settings; starting afresh", stacklevel=2)
                self._runs.clear()
        return saved

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._due

    def keep(self, key: str, saved: Saved) -> None:
        """Remember a run, and write the file if that is due."""
        tensors = {name: value.detach().to("cpu", copy=True) for name, value in saved.tensors.items()}
        self._runs[key] = Saved(saved.record, tensors)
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
