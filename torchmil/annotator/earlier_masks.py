"""The masks' weights in model files of formats 2 and 3, as today's `MaskModel`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchmil.localization.cells import resized
from torchmil.localization.instance_classifier import InstanceClassifier
from torchmil.localization.mask_model import Maps, MaskModel, MaskSettings

_NEVER = -30.0  # the logit of a column that nothing may show
_LEAST_NONE = 0.05
_CELL = 4  # pixels


def masks_of_format_2(regions: dict[str, Tensor], terms: int) -> MaskModel:
    """Its classifier was a part of the model of regions, from whose state this takes it."""
    weight, bias, context = (regions.pop(name) for name in ("head", "bias", "context"))
    lacking = 0, terms + 1 - len(bias)  # the column for none
    state = {"weight": F.pad(weight, lacking), "bias": F.pad(bias, lacking, value=_NEVER), "context": context}
    classifier = InstanceClassifier(state | {name: regions[name].clone() for name in ("centre", "factor")})
    return MaskModel(MaskSettings(zoom=2), classifier)


class ConvolutionalMasks(MaskModel):
    """The model of format 3. Its head is a convolutional network, which is run from its stored weights.

    Args:
        stored: the settings as that format has them.
    """

    def __init__(self, stored: dict[str, Any], state: dict[str, Tensor]) -> None:
        stored = {"prior_power": 0.4, "glass_is_none": False} | stored
        blank = ["white"] * stored["glass_is_none"]
        settings = MaskSettings(1, (), stored["weight"], stored["prior_power"], blank=blank)
        super().__init__(settings, InstanceClassifier.restore(state, "classifier."))
        self.stored = stored
        if stored["width"]:
            self.head = nn.Module()
            for name, values in state.items():
                if not name.startswith("classifier."):
                    self.head.register_buffer(name.removeprefix("head.").replace(".", "/"), values)

    def join(self, prior: Tensor, logits: Tensor) -> Tensor:
        return super().join(torch.cat([prior[:-1], prior[-1:].clamp_min(_LEAST_NONE)]), logits)

    @property
    def reads_backbone(self) -> bool:
        return self.head is not None and "projection/axes" in self._weights

    def logits(self, pixels: Tensor, maps: Maps) -> Tensor:
        rows, columns = (
            2 * max(1, round(side * self.stored["scale"] / (2 * _CELL))) for side in pixels.shape[1:]
        )
        image = resized(pixels, _CELL * rows, _CELL * columns).to(self.device)[None] / 255 - 0.5
        fine = self._layer("stem/1", self._layer("stem/0", image, 2, 1), 2, 1)
        direct: Tensor | float = 0.0
        if maps and "projection/axes" in self._weights:
            cells = self._projected(maps, rows, columns)
            fine = fine + self._layer("join", cells)
            direct = self._linear("direct", cells)
        coarse = self._layer("shrink", fine, 2)
        for i, dilation in enumerate((1, 2)):
            coarse = coarse + self._layer(f"context/{i}", coarse, 1, dilation, dilation)
        fused = self._layer("fuse", fine + F.interpolate(coarse, scale_factor=2.0))
        return (self._linear("output", fused) + direct)[0]

    @property
    def _weights(self) -> dict[str, Tensor]:
        assert self.head is not None
        return dict(self.head.named_buffers(remove_duplicate=False))

    def _layer(self, name: str, x: Tensor, stride: int = 1, padding: int = 0, dilation: int = 1) -> Tensor:
        weights = self._weights
        x = F.conv2d(x, weights[f"network/{name}/0/weight"], None, stride, padding, dilation)
        mean, variance, gain, bias = (
            weights[f"network/{name}/1/{part}"] for part in ("running_mean", "running_var", "weight", "bias")
        )
        return F.batch_norm(x, mean, variance, gain, bias).relu()

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return F.conv2d(x, self._weights[f"network/{name}/weight"], self._weights[f"network/{name}/bias"])

    def _projected(self, maps: Any, rows: int, columns: int) -> Tensor:
        """That format averaged the maps of the strides 4 and 8 down to a stride of 14."""
        sized = []
        for name in sorted(maps):
            planes = maps[name].to(self.device, torch.float32)
            if name in ("stride 4", "stride 8"):
                planes = F.adaptive_avg_pool2d(planes, (8 * planes.shape[1] // 14, 8 * planes.shape[2] // 14))
            sized.append(F.interpolate(planes[None], (rows, columns), mode="bilinear")[0])
        cells = torch.cat(sized).flatten(1) - self._weights["projection/centre"][:, None]
        return (self._weights["projection/axes"].T @ cells).view(1, -1, rows, columns)
