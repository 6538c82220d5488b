"""The head's training loop."""

import numpy as np
import torch
from torch import Tensor

from torchmil.localization.head import augmentation
from torchmil.localization.head.examples import Examples, Lesson
from torchmil.localization.head.loss import mask_loss
from torchmil.localization.head.network import CELL, MaskNetwork
from torchmil.runtime import Draws, upload
from torchmil.runtime.progress import Progress, progress_bar

BATCH = 16
OUTLINED = 6  # of a batch
PEAK_RATE = 6e-3
DECAY = 0.01
MAP_DROPOUT = 0.3
_WINDOW = 16  # cells along the side of a crop, for pictures that are too large to take whole
_MOST_CELLS = 16 * 24


def train(network: MaskNetwork, lesson: Lesson, steps: int, seed: int, progress: Progress) -> None:
    """Lower `mask_loss` by AdamW, in one cycle of ``steps``."""
    examples = lesson.examples
    device = examples.pixels.device
    rng = np.random.default_rng(seed)
    draws = Draws(seed, device)
    optimizer = torch.optim.AdamW(network.parameters(), PEAK_RATE, weight_decay=DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, PEAK_RATE, steps + 1, pct_start=0.15)
    network.train()
    with progress_bar(steps, "learning masks", progress, "step") as bar:
        for rows in upload(_draw_rows(examples, steps, rng), device):
            batch = _batch(examples, rows, rng)
            batch = augmentation.turned(batch, rng)
            batch = augmentation.restained(batch, draws)
            batch = augmentation.mixed(batch, draws)
            if lesson.paint_glass:
                batch = augmentation.with_glass(batch, draws)
            kept = draws.uniform(*batch.maps.shape[:2], 1, 1) >= MAP_DROPOUT
            logits = network(batch.pixels, batch.maps * (kept / (1 - MAP_DROPOUT)))
            optimizer.zero_grad()
            mask_loss(logits, batch, lesson.teacher_weight).backward()
            optimizer.step()
            schedule.step()
            bar.update()
    network.requires_grad_(False).eval()


def _draw_rows(examples: Examples, steps: int, rng: np.random.Generator) -> np.ndarray:
    """``(steps, BATCH)`` pictures. Rare mixes of terms come more often, and outlined ones in each batch."""
    terms = examples.allowed[:, :-1, 0, 0].cpu().numpy()
    _, mixes, counts = np.unique(terms, axis=0, return_inverse=True, return_counts=True)
    chances = counts[mixes.ravel()] ** -0.5
    rows = rng.choice(len(terms), (steps, BATCH), p=chances / chances.sum())
    outlined = np.flatnonzero(examples.outlines.flatten(1).any(1).cpu().numpy())
    if len(outlined):
        rows[:, :OUTLINED] = rng.choice(outlined, (steps, OUTLINED))
    return rng.permuted(rows, axis=1)


def _batch(examples: Examples, rows: Tensor, rng: np.random.Generator) -> Examples:
    """Some pictures as floats. Large ones are cropped, and a crop need not show its picture's terms."""
    height, width = examples.allowed.shape[2:]
    grids = examples.grids
    required = examples.required[rows]
    if height * width > _MOST_CELLS:
        top, left = (int(rng.integers(max(1, side - _WINDOW + 1))) for side in (height, width))
        scales = [CELL] + [1] * (len(grids) - 1)
        grids = tuple(
            grid[..., n * top : n * (top + _WINDOW), n * left : n * (left + _WINDOW)]
            for grid, n in zip(grids, scales)
        )
        required = torch.zeros_like(required)
    pixels, *cells = (grid.index_select(0, rows).float() for grid in grids)
    return Examples._make([pixels / 255, *cells, required])
