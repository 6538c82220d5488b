"""Normalise haematoxylin and eosin by Macenko's method, with one estimate for each slide or image."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmil.core.devices import full_precision, upload
from torchmil.io.slides.tissue import USUAL_GLASS, pen_coloured_strokes

REFERENCE = ((1.05, 0.20), (1.25, 0.80), (0.62, 0.35))
"""The optical densities of red, green and blue (rows) in strong haematoxylin and strong eosin (columns)."""

_GLASS = 245.0
_SAMPLED_SIDE = 64


class Stains(NamedTuple):
    """A slide's ``(3, 2)`` densities, laid out as `REFERENCE` is, and the ``(3,)`` colour of its glass."""

    densities: np.ndarray
    glass: np.ndarray


def unmarked(picture: np.ndarray) -> np.ndarray:
    """The ``(N, 3)`` pixels of ``(h, w, 3)`` that no pen has touched. A pen would pass for a stain."""
    return picture[~pen_coloured_strokes(picture)]


def estimate_stains(pixels: np.ndarray, glass: tuple[int, int, int]) -> Stains | None:
    """From ``(N, 3)`` uint8 pixels of tissue. None if they do not show two stains."""
    white = np.array(glass, dtype=np.float64)
    density = -np.log(np.maximum(pixels, 1) / white)
    density = density[np.linalg.norm(density, axis=1) > 0.25]
    if len(density) < 100:
        return None
    plane = np.linalg.eigh(density.T @ density)[1][:, :0:-1]
    plane = plane * np.sign(plane[:, :1].sum())
    along, across = (density @ plane).T
    angles = np.percentile(np.arctan2(across, along), [1, 99])
    if angles[1] - angles[0] < 0.05:
        return None
    vectors = plane @ np.stack([np.cos(angles), np.sin(angles)])
    vectors = vectors[:, np.argsort(-vectors[0])]  # haematoxylin absorbs more red
    strong = np.percentile(density @ np.linalg.pinv(vectors).T, 99, axis=0)
    return Stains(vectors * strong, white)


@full_precision
def normalize_stains(tiles: Tensor, stains: Stains, reference: Tensor) -> Tensor:
    """``(B, 3, H, W)`` uint8 tiles, as they would look with the ``(3, 2)`` reference's stains."""
    unmix = upload(np.linalg.pinv(stains.densities).astype(np.float32), tiles.device)
    glass = upload(stains.glass.astype(np.float32), tiles.device)
    logs = (tiles.flatten(2).clamp_min(1) / glass[:, None]).log_()
    mixed = (reference @ unmix @ logs).exp_().mul_(_GLASS)
    return mixed.round_().clamp_(0, 255).to(torch.uint8).view(tiles.shape)


def normalize_each(images: Tensor, reference: Tensor) -> Tensor:
    """`normalize_stains` with each image's own stains. One that does not show two stays as it is."""
    step = max(1, min(images.shape[2:]) // _SAMPLED_SIDE)
    samples = images[:, :, ::step, ::step].permute(0, 2, 3, 1).cpu().numpy()
    normalised = images.clone()
    for i, sample in enumerate(samples):
        if (stains := estimate_stains(unmarked(sample), USUAL_GLASS)) is not None:
            normalised[i] = normalize_stains(images[i : i + 1], stains, reference)[0]
    return normalised
