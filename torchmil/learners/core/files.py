"""A fitted learner as a record and tensors, and back."""

from typing import Any

from sklearn.base import clone
from torch import Tensor

from torchmil.io.atomic import PathLike
from torchmil.io.model_files import write_file
from torchmil.learners import LEARNERS
from torchmil.registry import Description


def write_learner(path: PathLike, learner: Any) -> None:
    write_file(path, "learner", {"learner": LEARNERS.describe(learner)}, learner.state_dict())


def restore_learner(saved: Description, state: dict[str, Tensor], given: Any) -> Any:
    """``given`` stands in for a learner of the user's own, or for an ensemble with such a member."""
    parts = [saved, *(saved.get("settings", {}).get("members") or ())]
    own = given is not None and any("own" in part for part in parts)
    learner = clone(given, safe=False) if own else LEARNERS.build(saved)
    learner.load_state_dict(state)
    return learner.eval()
