"""A convolutional head, which some model files hold. No fit makes one."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.annotator.maps.instance_classifier import InstanceClassifier
from torchmil.annotator.maps.mask_model import Calls, Maps, MaskModel, MaskSettings
from torchmil.core.devices import TensorState
from torchmil.io.model_files import within
from torchmil.kernels.cells import resized

_LEAST_NONE = 0.05
_CELL = 4  # pixels


class ConvolutionalMasks(MaskModel):
    """A `MaskModel` whose head is a network of six layers, which is run from its stored weights."""

    @classmethod
    def restore(cls, settings: MaskSettings, state: dict[str, Tensor]) -> MaskModel:
        head = TensorState(within(state, "head."))
        return cls(settings, InstanceClassifier.restore(state, "classifier."), head=head)

    def join(self, prior: Tensor, logits: Tensor) -> Tensor:
        return super().join(torch.cat([prior[:, :-1], prior[:, -1:].clamp_min(_LEAST_NONE)], 1), logits)

    def is_contested(self, prior: Tensor, calls: Calls) -> Tensor:
        """This head may say none anywhere."""
        return torch.ones_like(calls.called[:, 0])

    @property
    def reads_backbone(self) -> bool:
        return "projection/axes" in self._weights

    def cells(self, pixels: Tensor, maps: Maps) -> Tensor:
        """The backbone's maps on the network's grid. Without a backbone they have no channels."""
        scale = self.settings.convolution_scale
        assert scale is not None
        rows, columns = (2 * max(1, round(side * scale / (2 * _CELL))) for side in pixels.shape[2:])
        if maps and self.reads_backbone:
            return self._projected(maps, rows, columns)
        return torch.zeros(pixels.shape[0], 0, rows, columns, device=self.device, dtype=torch.float32)

    def logits(self, pixels: Tensor, cells: Tensor) -> Tensor:
        image = resized(pixels.float(), _CELL * cells.shape[2], _CELL * cells.shape[3]) / 255 - 0.5
        fine = self._layer("stem/1", self._layer("stem/0", image, 2, 1), 2, 1)
        direct: Tensor | float = 0.0
        if cells.shape[1]:
            fine = fine + self._layer("join", cells)
            direct = self._linear("direct", cells)
        coarse = self._layer("shrink", fine, 2)
        for i, dilation in enumerate((1, 2)):
            coarse = coarse + self._layer(f"context/{i}", coarse, 1, dilation, dilation)
        fused = self._layer("fuse", fine + F.interpolate(coarse, scale_factor=2.0))
        return self._linear("output", fused) + direct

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

    def _projected(self, maps: Mapping[str, Tensor], rows: int, columns: int) -> Tensor:
        """The maps of the strides 4 and 8 are averaged down to a stride of 14."""
        sized = []
        for name in sorted(maps):
            planes = maps[name].to(self.device, torch.float32)
            if name in ("stride 4", "stride 8"):
                planes = F.adaptive_avg_pool2d(planes, (8 * planes.shape[2] // 14, 8 * planes.shape[3] // 14))
            sized.append(F.interpolate(planes, (rows, columns), mode="bilinear"))
        cells = torch.cat(sized, 1).flatten(2) - self._weights["projection/centre"][:, None]
        return (self._weights["projection/axes"].T @ cells).unflatten(2, (rows, columns))
