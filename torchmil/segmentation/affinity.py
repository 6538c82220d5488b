"""The two graphs that Normalized Cut works on."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.kernels.spectral import FAINTEST, affinity


def neighbour_contrast(colour: Tensor, neighbours: Tensor) -> Tensor:
    """``(B, N, K)`` colour distances between nodes ``(B, N, 3)`` and their ``(B, N, K)`` neighbours."""
    planes = colour.mT
    others = planes.gather(2, neighbours.flatten(1)[:, None].expand(-1, 3, -1))
    return (others.unflatten(2, neighbours.shape[1:]) - planes[..., None]).square_().sum(1).sqrt_()


def _median(values: Tensor) -> Tensor:
    """Per image. ``median(dim)`` raises under deterministic algorithms on CUDA; ``topk`` does not."""
    values = values.flatten(1)
    if values.shape[1] == 0:
        return values.new_zeros(len(values))
    return values.topk((values.shape[1] + 1) // 2, largest=False, sorted=False).values.amax(1)


def typical_contrast(planes: Tensor) -> Tensor:
    """``(B,)`` median distance between adjacent entries of ``(B, 3, rows, columns)``."""
    steps = [planes.diff(dim=dim).square().sum(1).flatten(1) for dim in (2, 3)]
    return _median(torch.cat(steps, 1)).sqrt()


def superpixel_affinity(colour: Tensor, centre: Tensor, area: Tensor, scale: Tensor, reach: float) -> Tensor:
    """W = (exp(-colour distance / scale) + 1e-5) x Gaussian(distance; reach) x both areas, ``(B, N, N)``."""
    return affinity(colour / scale[:, None, None], centre / (math.sqrt(2) * reach), area)


def feature_affinity(
    features: Tensor, colour: Tensor, centre: Tensor, area: Tensor, scales: tuple[float, float], reach: float
) -> Tensor:
    """`superpixel_affinity` x exp(-cosine distance / scale) of ``(B, N, C)`` features, centred per image."""
    unit = F.normalize(features - features.mean(1, keepdim=True), dim=-1, eps=1e-3)
    likeness = torch.baddbmm(
        unit.new_ones(()), unit, unit.mT, beta=-1 / scales[0], alpha=1 / scales[0]
    ).exp_()
    return likeness.mul_(affinity(colour / scales[1], centre / (math.sqrt(2) * reach), area))


class PixelGraph:
    """Shi and Malik's graph: pixels within ``radius`` are joined by colour likeness x nearness.

    The weights are one plane per neighbour offset, and products are sums of shifted planes. With
    ``radius`` columns of padding an image flattens into a row, so that each shift is one slice.

    Attributes:
        shifts: the offsets in that row, one for each pair of opposite directions.
        weights: ``(B, shifts, length)``, between entry ``i`` and entry ``i + shift``.
        degree: ``(B, length)``, zero on the padding.
    """

    def __init__(self, luv: Tensor, radius: int, contrast: float) -> None:
        self.height, self.width = luv.shape[-2:]
        self.radius = radius
        offsets = [
            (dy, dx)
            for dy in range(min(radius + 1, self.height))
            for dx in range(-radius, radius + 1)
            if (dy, dx) > (0, 0) and dy * dy + dx * dx <= radius * radius
        ]
        self.shifts = [dy * (self.width + radius) + dx for dy, dx in offsets]
        scale = (contrast * typical_contrast(luv)).clamp_min(1.0)[:, None]
        colour, real = self.flatten(luv), self.flatten(torch.ones_like(luv[:, 0]))
        self.weights = luv.new_zeros(len(luv), len(offsets), real.shape[-1])
        self.degree = torch.zeros_like(real)
        for plane, shift, (dy, dx) in zip(self.weights.unbind(1), self.shifts, offsets):
            distance = (colour[..., shift:] - colour[..., :-shift]).square_().sum(1).sqrt_()
            # The floor ties odd pixels to their neighbours; each would otherwise claim an eigenvector.
            likeness = (-distance / scale).clamp_min_(-FAINTEST).exp_().add_(3e-3)
            nearness = math.exp(-(dy * dy + dx * dx) / (2 * radius * radius))
            plane[:, :-shift] = likeness * real[:, shift:] * real[:, :-shift] * nearness
            self.degree += plane
            self.degree[:, shift:] += plane[:, :-shift]
        self.inverse_root = self.degree.clamp_min(1e-12).rsqrt() * real
        self._normalised = [
            (plane[:, :-shift] * self.inverse_root[:, :-shift] * self.inverse_root[:, shift:])[:, None]
            for plane, shift in zip(self.weights.unbind(1), self.shifts)
        ]

    def flatten(self, maps: Tensor) -> Tensor:
        """``(..., H, W) -> (..., length)``."""
        return F.pad(maps, (0, self.radius)).flatten(-2)

    def unflatten(self, rows: Tensor) -> Tensor:
        """``(..., length) -> (..., H, W)``."""
        return rows.unflatten(-1, (self.height, -1))[..., : self.width]

    def add_product_(self, out: Tensor, vectors: Tensor, factor: float = 1.0) -> Tensor:
        """``out += factor * D^-1/2 W D^-1/2 vectors``, for row vectors ``(B, k, length)``."""
        for plane, shift in zip(self._normalised, self.shifts):
            out[..., :-shift].addcmul_(plane, vectors[..., shift:], value=factor)
            out[..., shift:].addcmul_(plane, vectors[..., :-shift], value=factor)
        return out

    def coarsen(self, groups: Tensor, count: int) -> Tensor:
        """``(B, count, count)``: the weights summed between the ``(B, length)`` groups of pixels."""
        total = self.weights.new_zeros(len(groups), count * count)
        for plane, shift in zip(self.weights.unbind(1), self.shifts):
            total.scatter_add_(1, groups[:, :-shift] * count + groups[:, shift:], plane[:, :-shift])
        total = total.view(-1, count, count)
        return total + total.mT
