"""Layers and likelihoods for your own training loop."""

import warnings
from importlib import import_module
from typing import TYPE_CHECKING, Any

# Lazy, so that the pooling layers do not wait for gpytorch.
_HOMES = {
    "BagELBO": "likelihood",
    "BagPool": "pooling",
    "GatedAttentionPool": "pooling",
    "InstanceGP": "gp",
    "PrototypeMap": "pooling",
    "SoftmaxBagLikelihood": "likelihood",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from torchmil.nn.gp import InstanceGP as InstanceGP
    from torchmil.nn.likelihood import BagELBO as BagELBO
    from torchmil.nn.likelihood import SoftmaxBagLikelihood as SoftmaxBagLikelihood
    from torchmil.nn.pooling import BagPool as BagPool
    from torchmil.nn.pooling import GatedAttentionPool as GatedAttentionPool
    from torchmil.nn.pooling import PrototypeMap as PrototypeMap


# gpytorch's linear_operator sets this off on import; no user of ours can act on it.
warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"torchmil.nn.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'torchmil.nn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
