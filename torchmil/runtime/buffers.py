"""Room for large temporary matrices."""

import numpy as np
import torch
from torch import Tensor

_HUGE = 2**22  # bytes


def empty_matrix(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """As ``torch.empty``. NumPy asks Linux for huge pages, which are several times quicker to touch first."""
    size = rows * columns * dtype.itemsize
    if device.type != "cpu" or size < _HUGE:
        return torch.empty(rows, columns, dtype=dtype, device=device)
    memory = np.empty(size + 64, dtype=np.uint8)
    start = -memory.ctypes.data % 64  # aligned like torch's own, so that sums round alike
    return torch.from_numpy(memory[start : start + size]).view(dtype).view(rows, columns)
