"""Keep sensitive arithmetic in float32, whatever the caller has switched on."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from torchmil.runtime.devices import accelerator

P = ParamSpec("P")
R = TypeVar("R")


def at_least_float32(x: Tensor) -> Tensor:
    """Keep float64; make everything else float32."""
    return x if x.dtype == torch.float64 else x.float()


@contextmanager
def _exact_products() -> Iterator[None]:
    """Switch matrix products and convolutions to IEEE float32."""
    backends: Any = torch.backends
    products = [backends.cuda.matmul, backends.mkldnn.matmul]
    switches = [*products, backends.mkldnn.conv, *([backends.cudnn.conv] * torch.cuda.is_available())]
    before = [switch.fp32_precision for switch in switches]
    with ExitStack() as stack:
        # From the top down: a switch that follows its parent is never set, so it goes on following.
        for switch in [backends, backends.cudnn, *switches] if set(before) - {"none", "ieee"} else []:
            if switch.fp32_precision == "ieee":
                continue
            stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
            if switch in products and (legacy := _legacy_precision()) != "highest":
                # torch has an old switch for both products too, and fails while old and new disagree.
                for product, found in zip(products, before):
                    follows = product.fp32_precision == "ieee" != found
                    stack.callback(setattr, product, "fp32_precision", "none" if follows else found)
                stack.callback(torch.set_float32_matmul_precision, legacy)
                torch.set_float32_matmul_precision("highest")
            switch.fp32_precision = "ieee"
        yield


def _legacy_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # only the new switches are in use
        return "highest"


def _gpu_type() -> str:
    return accelerator() or "cpu"


def full_precision(function: Callable[P, R]) -> Callable[P, R]:
    """Run with autocast and TF32 off, and put the caller's settings back."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling():
            with torch.autocast("cpu", enabled=False):
                if not torch.is_autocast_enabled(_gpu_type()):
                    return function(*args, **kwargs)
                with torch.autocast(_gpu_type(), enabled=False):
                    return function(*args, **kwargs)
        with ExitStack() as stack:
            for kind in ("cpu", _gpu_type()):
                if torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, enabled=False))
            stack.enter_context(_exact_products())
            return function(*args, **kwargs)

    return wrapper
