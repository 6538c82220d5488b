"""A small network of your own that a model file can hold."""

import inspect
from typing import Self

from torch import nn

from torchmil.core.errors import InputError, listing
from torchmil.core.types import Record

_LAYERS = {
    layer.__name__: layer
    for layer in (
        nn.Conv2d,
        nn.BatchNorm2d,
        nn.GroupNorm,
        nn.MaxPool2d,
        nn.AvgPool2d,
        nn.ReLU,
        nn.GELU,
        nn.SiLU,
    )
}


class PlainSequential(nn.Sequential):
    """A ``Sequential`` of torch's common image layers. As an encoder, it loads again without your code.

    >>> encoder = PlainSequential(nn.Conv2d(3, 8, 3, stride=2, bias=False), nn.ReLU())
    >>> PlainSequential.build(encoder.describe())[0]
    Conv2d(3, 8, kernel_size=(3, 3), stride=(2, 2), bias=False)
    """

    def describe(self) -> list[tuple[str, Record]]:
        """Each layer's name and arguments."""
        if others := [type(layer).__name__ for layer in self if type(layer) not in _LAYERS.values()]:
            raise InputError(f"a PlainSequential holds only {listing(_LAYERS)}, and not {listing(others)}")
        return [(type(layer).__name__, _arguments(layer)) for layer in self]

    @classmethod
    def build(cls, layers: list[tuple[str, Record]]) -> Self:
        """What `describe` described, with new weights."""
        return cls(*(_LAYERS[name](**_with_tuples(arguments)) for name, arguments in layers))


def _arguments(layer: nn.Module) -> Record:
    names = set(inspect.signature(type(layer)).parameters) - {"device", "dtype"}
    return {
        name: layer.bias is not None if name == "bias" else getattr(layer, name) for name in sorted(names)
    }


def _with_tuples(arguments: Record) -> Record:
    """JSON has made lists of them."""
    return {name: tuple(value) if isinstance(value, list) else value for name, value in arguments.items()}
