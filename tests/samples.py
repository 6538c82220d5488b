"""Small data with known answers."""

import numpy as np
import torch
from skimage import data

import torchmil
from torchmil.learners import LEARNERS

LEARNER_NAMES = [LEARNERS[name].__name__ for name in LEARNERS]
PINK, PURPLE = (225, 140, 190), (110, 60, 150)
_QUICK = {
    "GPMIL": {"inducing": 16, "max_steps": 40},
    "EBMIL": {"rounds": 20},
    "AttentionMIL": {"hidden": 16, "learning_rate": 0.01},
    "CLAM": {"hidden": 16, "learning_rate": 0.01},
    "TransMIL": {"hidden": 16, "heads": 2, "learning_rate": 0.005},
    "DiverseDensity": {"starts": 2, "steps": 40},
    "MIBoosting": {"rounds": 30},
}


def quick(name, **settings):
    """A learner with settings that suit tiny data."""
    if name == "Ensemble":
        settings = {"members": [quick("SetKernelGP"), quick("GPMIL", max_steps=20)], "folds": 2, **settings}
    return getattr(torchmil, name)(**{**_QUICK.get(name, {}), **settings})


def planted(count, terms=2, width=4, seed=0):
    """Bags of noise, in which term t puts one instance far along axis t. Instance t is that witness."""
    rng = np.random.default_rng(seed)
    y = rng.integers(0, 2, (count, terms))
    bags = [rng.normal(size=(rng.integers(terms + 1, terms + 5), width)).astype(np.float32) for _ in y]
    for bag, row in zip(bags, y):
        bag[range(terms), range(terms)] += 8 * row
    return bags, y


def ragged(sizes, width, seed=0, dtype=np.float32):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=(size, width)).astype(dtype) for size in sizes]


def section(seed, radius, side=64):
    """Pink tissue with a purple disc, and the disc's mask. The seed alone places the disc."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:side, :side] / side - rng.uniform(0.35, 0.65, (2, 1, 1))
    disc = np.hypot(y, x) < radius
    noise = rng.integers(-9, 10, (side, side, 3))
    return (np.where(disc[..., None], PURPLE, PINK) + noise).astype(np.uint8), disc


def iou(found, truth):
    return (found & truth).sum() / (found | truth).sum()


def photos(height=96, width=96):
    """Four different photographs, (4, 3, H, W) uint8."""
    pictures = [data.astronaut(), data.coffee(), data.chelsea(), data.immunohistochemistry()]
    crops = [picture[: 2 * height : 2, 40 : 40 + 2 * width : 2] for picture in pictures]
    return torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2).contiguous()


def numpy(values):
    return values.detach().cpu().numpy() if isinstance(values, torch.Tensor) else np.asarray(values)
