"""What one pass over a large bag tells of its columns."""

import numpy as np
import torch
from torch import Tensor

from torchmil.runtime import spans

_LARGE = 256  # instances per bag, on average


def are_large(sizes: np.ndarray) -> bool:
    """Whether bags are like slides, so that a few rows of statistics for each are small beside them."""
    return bool(len(sizes) and sizes.mean() >= _LARGE)


def column_statistics(x: Tensor) -> Tensor:
    """``(4, D)``: the mean, the standard deviation, the least and the greatest of each column.

    The last two are finite only if all the values are.
    """
    dtype = torch.promote_types(x.dtype, torch.float32)
    first = x[0].to(dtype)  # measured from a row, a constant column is exactly zero
    total, squares = (
        torch.zeros_like(first, dtype=torch.float64),
        torch.zeros_like(first, dtype=torch.float64),
    )
    least, greatest = first, first
    for span in spans(len(x), (2**17 if x.is_cpu else 2**26) // x.shape[1]):  # a CPU's block stays in cache
        block = x[span].to(dtype, copy=True)
        least, greatest = least.minimum(block.amin(0)), greatest.maximum(block.amax(0))
        total += block.sub_(first).sum(0)
        squares += block.square_().sum(0)
    mean = total / len(x)
    deviation = (squares / len(x) - mean.square()).clamp_min(0).sqrt()
    return torch.stack([(first + mean).to(dtype), deviation.to(dtype), least, greatest])
