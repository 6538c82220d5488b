"""What the layers ask of their input."""

from torch import Tensor, nn

from torchmil.bags import Bags
from torchmil.errors import InputError


def check_bags(layer: nn.Module, bags: object, width: int | None = None) -> None:
    """Require `Bags` of that width, and say how to make them from what was given."""
    name = type(layer).__name__
    if isinstance(bags, Bags):
        if width is not None and bags.width != width:
            raise InputError(f"{name} was built for {width} features, but the bags have {bags.width}")
        return
    if not isinstance(bags, Tensor):
        given, cure = f"a {type(bags).__name__}", "pack one (instances, D) matrix per bag with Bags(matrices)"
    else:
        given = f"a tensor of shape {tuple(bags.shape)}"
        cure = (
            "pass Bags(x) for bags of one size, or Bags.from_padded(x, mask) for padded ones"
            if bags.ndim == 3
            else "pass Bags([x]) for one bag, or Bags.from_packed(x, sizes) for several"
        )
    raise InputError(f"{name} takes torchmil.Bags, but got {given}: {cure}")


def check_dropout(dropout: float) -> None:
    if not 0 <= dropout < 1:
        raise InputError(f"dropout must be at least 0 and below 1, got {dropout}")
