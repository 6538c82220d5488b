"""A backbone's early maps, which show finer detail than its last one. They come from the same pass."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from torchmil.features.backbones import Backbone

_STRIDES = (4, 8, 16)  # of the stages of a convolutional network that are kept


@contextmanager
def early_maps(features: nn.Module, height: int, width: int) -> Iterator[dict[str, Tensor]]:
    """While it is open, a pass over images of this size fills the result with ``(B, C, h, w)`` maps.

    They come from the first `Backbone` among the features: the last map at each of three strides of a
    convolutional network, or the tokens after half of a transformer's blocks.
    """
    found: dict[str, Tensor] = {}
    backbone = next((module for module in features.modules() if isinstance(module, Backbone)), None)
    if backbone is None or "stride" not in backbone.settings:
        yield found
        return
    size = backbone.input_size(height, width)
    thread = threading.get_ident()
    middle = _middle_block(backbone.network)

    def keep(module: nn.Module, _: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) else output
        if not isinstance(output, Tensor) or threading.get_ident() != thread:
            return
        if output.ndim == 3 and module is middle:
            rows, columns = (side // backbone.settings["stride"] for side in size)
            if 0 <= output.shape[1] - rows * columns <= 16:  # class and register tokens come first
                found["middle block"] = output[:, -rows * columns :].mT.unflatten(2, (rows, columns))
        for stride in _STRIDES if backbone.settings["stride"] > _STRIDES[-1] else ():
            if output.shape[2:] == (size[0] // stride, size[1] // stride):
                found[f"stride {stride}"] = output

    with ExitStack() as stack:
        for name, module in backbone.network.named_modules():
            if name.count(".") < 3:
                stack.enter_context(module.register_forward_hook(keep))
        yield found
    if "stride 4" in found:  # no finer than the cells
        found["stride 4"] = F.avg_pool2d(found["stride 4"], 2, ceil_mode=True)


def _middle_block(network: nn.Module) -> nn.Module | None:
    stacks = [module for module in network.modules() if isinstance(module, nn.ModuleList | nn.Sequential)]
    blocks = max(stacks, key=len, default=())
    return blocks[len(blocks) // 2 - 1] if len(blocks) > 1 else None
