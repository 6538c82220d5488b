"""A fitted learner as a record and tensors, and back."""

import warnings
from typing import Any

from sklearn.base import clone
from torch import Tensor

from torchmil.io.atomic import PathLike
from torchmil.io.model_files import write_model_file
from torchmil.learners import LEARNERS
from torchmil.registry import Description


def write_learner(path: PathLike, learner: Any) -> None:
    write_model_file(path, "learner", {"learner": LEARNERS.describe(learner)}, learner.state_dict())
    warn_of_training_data(path, learner)


def warn_of_training_data(path: PathLike, learner: Any) -> None:
    """Tell whoever writes a file of a learner that is made of its training data."""
    if learner.holds_training_features():
        warnings.warn(
            f"{path}: this {type(learner).__name__} is made of its training data, so the file holds features "
            "of single training inputs, and perhaps their names and pictures; before you share a model, fit "
            "it with the default learner",
            stacklevel=3,
        )


def restore_learner(saved: Description, state: dict[str, Tensor], given: Any) -> Any:
    """``given`` stands in for a learner of the user's own, or for an ensemble with such a member."""
    parts = [saved, *(saved.get("settings", {}).get("members") or ())]
    own = given is not None and any("own" in part for part in parts)
    learner = clone(given, safe=False) if own else LEARNERS.build(saved)
    learner.load_state_dict(state)
    return learner.eval()
