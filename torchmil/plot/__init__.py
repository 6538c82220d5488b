"""Each stage as a picture, in one line.

Every function returns a matplotlib figure, which shows in a notebook, and which ``savefig`` writes. With
``ax``, it draws into that part of your own figure, such as one of pyplot's windows.

An image is a path, a PIL image, an ``(H, W, C)`` array or a ``(C, H, W)`` tensor.
"""

from torchmil.plot.masks import correction, results
from torchmil.plot.stages import cut, eigenvectors, haar_bands, neighbours, prototypes, uncertainty

__all__ = [
    "correction",
    "cut",
    "eigenvectors",
    "haar_bands",
    "neighbours",
    "prototypes",
    "results",
    "uncertainty",
]
