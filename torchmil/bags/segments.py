"""Reductions over the instances of each bag, for values ``(total, ...)`` packed as in `Bags`."""

import torch
from torch import Tensor


def _owners(sizes: Tensor, values: Tensor) -> Tensor:
    return torch.repeat_interleave(sizes, output_size=values.shape[0])


def _traced_as(count: int, other: int) -> bool:
    """Whether two sizes are always equal in the graph that is being traced.

    One bag, or bags of one, then need no scatter, which ONNX runs slowly.
    """
    if not torch.compiler.is_compiling():
        return False
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(count == other)


def _per_bag(sizes: Tensor, values: Tensor) -> Tensor:
    return sizes.to(values.dtype).view(-1, *[1] * (values.ndim - 1))


def bag_sum(values: Tensor, sizes: Tensor) -> Tensor:
    """``(B, ...)`` sums."""
    if _traced_as(sizes.shape[0], values.shape[0]):
        return values
    if _traced_as(sizes.shape[0], 1):
        return values.sum(0, keepdim=True)
    return values.new_zeros(sizes.shape[0], *values.shape[1:]).index_add(0, _owners(sizes, values), values)


def bag_mean(values: Tensor, sizes: Tensor) -> Tensor:
    """``(B, ...)`` means."""
    return bag_sum(values, sizes) / _per_bag(sizes, values)


def bag_max(values: Tensor, sizes: Tensor) -> Tensor:
    """``(B, ...)`` maxima. ``segment_reduce`` has wrong gradients at ties; ``scatter_reduce`` is right."""
    if _traced_as(sizes.shape[0], values.shape[0]):
        return values
    if _traced_as(sizes.shape[0], 1):
        return values.amax(0, keepdim=True)
    index = _owners(sizes, values).view(-1, *[1] * (values.ndim - 1)).expand_as(values)
    lowest = values.new_full((sizes.shape[0], *values.shape[1:]), -torch.inf)
    return lowest.scatter_reduce(0, index, values, "amax")


def spread(per_bag: Tensor, sizes: Tensor, total: int) -> Tensor:
    """Repeat each bag's row for each of its instances."""
    if _traced_as(sizes.shape[0], total):
        return per_bag
    if _traced_as(sizes.shape[0], 1):
        return per_bag.expand(total, *per_bag.shape[1:])
    return torch.repeat_interleave(per_bag, sizes, dim=0, output_size=total)


def bag_logsumexp(values: Tensor, sizes: Tensor, *, mean: bool = False) -> Tensor:
    """``(B, ...)`` log of the sum, or of the mean, of exp(values)."""
    peak = bag_max(values.detach(), sizes)
    # The floor keeps exp() clear of denormal numbers, which CPUs handle slowly.
    shifted = (values - spread(peak, sizes, values.shape[0])).clamp_min(-60).exp()
    return (bag_mean if mean else bag_sum)(shifted, sizes).log() + peak


def bag_log_softmax(values: Tensor, sizes: Tensor) -> Tensor:
    """``(total, ...)`` log of each instance's softmax weight within its bag."""
    return values - spread(bag_logsumexp(values, sizes), sizes, values.shape[0])
