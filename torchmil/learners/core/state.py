"""How a learner's fitted state is kept.

Fitted state ends in an underscore. Tensors are buffers, modules are children, and the rest is JSON in
the extra state, so ``state_dict`` holds all of it and nothing needs pickle.
"""

import json
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchmil.io.model_files import json_tensor


def _is_fitted_name(name: str) -> bool:
    return name.endswith("_") and name[0] != "_"


def _plain_state(learner: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(learner).items() if _is_fitted_name(name)}


def _buffers(learner: nn.Module) -> dict[str, Tensor]:
    return dict(learner.named_buffers(recurse=False, remove_duplicate=False))


def fitted_state(learner: nn.Module) -> dict[str, Any]:
    """All of it, by its attributes' names."""
    return _plain_state(learner) | _buffers(learner) | dict(learner.named_children())


def replace_state(learner: nn.Module, state: dict[str, Any]) -> None:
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


def stored_state(state: dict[str, Tensor], device: torch.device) -> dict[str, Any]:
    """The `fitted_state` in a ``state_dict``, but for the children."""
    extra = json.loads(state["_extra_state"].cpu().numpy().tobytes())
    plain = {name: value for name, value in extra["plain"].items() if _is_fitted_name(name)}
    arrays = {name: np.array(plain[name], dtype) for name, dtype in extra["arrays"].items()}
    # A shared file comes without the signatures.
    names = [name for name in extra["buffers"] if name != "signatures_" or name in state]
    return plain | arrays | {name: state[name].to(device, copy=True) for name in names}
