"""A learner's fitted state: how it is kept, and how it is written to a file and read again."""

import json
import warnings
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from torch import Tensor, nn

from torchmil.core.registry import Description
from torchmil.core.types import Record
from torchmil.io.files import PathLike
from torchmil.io.model_files import json_tensor, write_model_file
from torchmil.learners import LEARNERS

# How a learner's fitted state is kept.
# Fitted state ends in an underscore. Tensors are buffers, modules are children, and the rest is JSON in the
# extra state, so ``state_dict`` holds all of it and nothing needs pickle.


def _is_fitted_name(name: str) -> bool:
    return name.endswith("_") and name[0] != "_"


def _plain_state(learner: nn.Module) -> Record:
    return {name: value for name, value in vars(learner).items() if _is_fitted_name(name)}


def _buffers(learner: nn.Module) -> dict[str, Tensor]:
    return dict(learner.named_buffers(recurse=False, remove_duplicate=False))


def fitted_state(learner: nn.Module) -> Record:
    """All of it, by its attributes' names."""
    return _plain_state(learner) | _buffers(learner) | dict(learner.named_children())


def replace_state(learner: nn.Module, state: Record) -> None:
    """Forget an earlier fit, and take that state."""
    for name in fitted_state(learner):
        delattr(learner, name)
    for name, value in state.items():
        setattr(learner, name, value)


def extra_state(learner: nn.Module) -> Tensor:
    """What is no tensor and no module, and the names of the tensors."""
    plain = _plain_state(learner)
    arrays = {name: value.dtype.str for name, value in plain.items() if isinstance(value, np.ndarray)}
    return json_tensor({"plain": plain, "arrays": arrays, "buffers": list(_buffers(learner))})


def stored_state(state: dict[str, Tensor], device: torch.device) -> Record:
    """The `fitted_state` in a ``state_dict``, but for the children."""
    extra = json.loads(state["_extra_state"].cpu().numpy().tobytes())
    plain = {name: value for name, value in extra["plain"].items() if _is_fitted_name(name)}
    arrays = {name: np.array(plain[name], dtype) for name, dtype in extra["arrays"].items()}
    # A shared file comes without the signatures.
    names = [name for name in extra["buffers"] if name != "signatures_" or name in state]
    return plain | arrays | {name: state[name].to(device, copy=True) for name in names}


# A fitted learner as a record and tensors, and back.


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
