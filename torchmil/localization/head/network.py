"""The head's network."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CELL = 4  # pixels along the side of a cell
MULTIPLE = 2 * CELL  # the sides of a picture are multiples of this


def _layer(inputs: int, outputs: int, kernel: int, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    padding = (dilation * (kernel - 1) + 1 - stride) // 2
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def _silent(inputs: int, outputs: int) -> nn.Conv2d:
    """A linear layer that starts at zero, so that a head with little training has little to say."""
    layer = nn.Conv2d(inputs, outputs, 1)
    for values in layer.parameters():
        nn.init.zeros_(values)
    return layer


class MaskNetwork(nn.Module):
    """Logits for each cell, from a picture's pixels and from a backbone's maps of it.

    Two layers read the pixels. Three more, on a grid that is twice as coarse, see about 64 pixels
    around each cell. A backbone's maps join the pixels' features, and also reach the logits directly.

    Args:
        columns: the number of terms, and one for none.
        channels: of the backbone's maps, or 0 without a backbone.
        width: of the hidden layers.

    >>> MaskNetwork(3, 0, 32)(torch.rand(2, 3, 64, 96), torch.empty(2, 0, 16, 24)).shape
    torch.Size([2, 3, 16, 24])
    """

    def __init__(self, columns: int, channels: int, width: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(_layer(3, width // 2, 4, 2), _layer(width // 2, width, 4, 2))
        self.join = _layer(channels, width, 1) if channels else None
        self.shrink = _layer(width, width, 2, 2)
        self.context = nn.ModuleList(_layer(width, width, 3, dilation=dilation) for dilation in (1, 2))
        self.fuse = _layer(width, width, 1)
        self.output = _silent(width, columns)
        self.direct = _silent(channels, columns) if channels else None
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    @property
    def first_layer(self) -> nn.Conv2d:
        return next(layer for layer in self.stem.modules() if isinstance(layer, nn.Conv2d))

    def forward(self, pixels: Tensor, maps: Tensor) -> Tensor:
        """``(B, 3, H, W)`` in 0..1 and ``(B, channels, h, w)`` to ``(B, columns, h, w)``."""
        pixels, maps = (x.contiguous(memory_format=torch.channels_last) for x in (pixels - 0.5, maps))
        fine = self.stem(pixels)
        if self.join is not None:
            fine = fine + self.join(maps)
        coarse = self.shrink(fine)
        for layer in self.context:
            coarse = coarse + layer(coarse)
        logits = self.output(self.fuse(fine + F.interpolate(coarse, scale_factor=2.0)))
        return logits if self.direct is None else logits + self.direct(maps)
