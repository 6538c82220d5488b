"""One class that is both a scikit-learn estimator and a torch module, and how its fitted state is kept.

Fitted state ends in an underscore. Tensors are buffers, modules are children, and the rest is JSON in
the extra state, so ``state_dict`` holds all of it and nothing needs pickle.
"""

import json
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import NotFittedError
from torch import Tensor, nn

from torchmil.io.model_files import to_json
from torchmil.runtime import Device, resolve_device


def _is_fitted_name(name: str) -> bool:
    return name.endswith("_") and name[0] != "_"


class EstimatorModule(ClassifierMixin, BaseEstimator, nn.Module):
    """Subclasses store their arguments unchanged, and assign fitted state to names that end in ``_``."""

    device: Device
    classes_: np.ndarray
    history_: list[dict[str, float]]  # if it iterates
    centre_: Tensor
    factor_: Tensor
    thresholds_: Tensor

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor) and name.endswith("_"):
            self.register_buffer(name, value.detach())
        elif name.endswith("_"):
            nn.Module.__setattr__(self, name, value)
        else:
            object.__setattr__(self, name, value)

    def _upgrade(self) -> None:
        """Fill in the fitted state that earlier releases did not keep."""

    def _adopt(self, other: "EstimatorModule") -> None:
        """Take over another's fitted state."""
        self._forget()
        fitted = {name: value for name, value in vars(other).items() if _is_fitted_name(name)}
        for name, value in [
            *fitted.items(),
            *other.named_buffers(recurse=False, remove_duplicate=False),
            *other.named_children(),
        ]:
            setattr(self, name, value)

    def __sklearn_is_fitted__(self) -> bool:
        return "thresholds_" in self._buffers

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"this {type(self).__name__} is not fitted yet: call fit first")

    def _plain_state(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if _is_fitted_name(name)}

    def _forget(self) -> None:
        for name in [*self._plain_state(), *self._buffers, *self._modules]:
            delattr(self, name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """``.to()`` moves the state and sets ``device``, which a clone then keeps. It never casts."""
        here = self.thresholds_.device if self.__sklearn_is_fitted__() else torch.device("cpu")
        target = fn(torch.zeros(0, device=here)).device
        self.device = str(target)
        return super()._apply(lambda tensor: tensor.to(target), recurse)

    def get_extra_state(self) -> Tensor:
        plain = self._plain_state()
        arrays = {name: value.dtype.str for name, value in plain.items() if isinstance(value, np.ndarray)}
        text = to_json({"plain": plain, "arrays": arrays, "buffers": list(self._buffers)})
        return torch.from_numpy(np.frombuffer(text.encode(), dtype=np.uint8).copy())

    def set_extra_state(self, state: Tensor) -> None:
        """Do nothing, because `_load_from_state_dict` has already read the extra state."""

    def _build_children(self, state: dict[str, Tensor]) -> None:
        """Make the fitted submodules, shaped to take ``state``. All other state is already in place."""

    def _build_own_children(self, state: dict[str, dict[str, Tensor]]) -> None:
        """Make the submodules that any learner may have, and take their entries out of ``state``."""

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        state = {
            key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)
        }
        if "_extra_state" in state:
            extra = json.loads(state["_extra_state"].cpu().numpy().tobytes())
            if self.device is not None:
                device = resolve_device(self.device)
            else:
                device = state.get("thresholds_", state["_extra_state"]).device
            self._forget()
            for name, value in extra["plain"].items():
                if _is_fitted_name(name):
                    setattr(
                        self,
                        name,
                        np.array(value, extra["arrays"][name]) if name in extra["arrays"] else value,
                    )
            for name in extra["buffers"]:
                if name != "signatures_" or name in state:  # a shared file comes without them
                    self.register_buffer(name, state[name].to(device, copy=True))
            self._upgrade()
            by_child: dict[str, dict[str, Tensor]] = {}
            for key in (key for key in state if "." in key):
                name, _, rest = key.partition(".")
                by_child.setdefault(name, {})[rest] = state[key]
            self._build_own_children(by_child)
            if by_child:
                self._build_children(state)
            for child in self.children():
                child.to(device).eval()
            self.requires_grad_(False)
            # What was filled in for an older file is then not reported as missing from it.
            for name, tensor in self.named_buffers(prefix.removesuffix(".")):
                state_dict.setdefault(name, tensor)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def settings(self) -> dict[str, Any]:
        """The arguments that a model file keeps. The device and the budget belong to the machine."""
        arguments = BaseEstimator.get_params(self, deep=False)
        return {name: value for name, value in arguments.items() if name not in ("device", "memory_budget")}
