"""The head's training loop."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from torchmil.localization.head.augmentation import augmented
from torchmil.localization.head.examples import Examples, Lesson
from torchmil.localization.head.loss import mask_loss
from torchmil.localization.head.network import CELL, MaskNetwork
from torchmil.localization.head.whitening import whitened
from torchmil.localization.labelling import lifts_against_none
from torchmil.runtime import Draws, spans, upload
from torchmil.runtime.progress import Progress, progress_bar

_STEPS_PER_PICTURE = 6
_MOST_STEPS = 1600  # for pictures of up to `_WINDOW` x `_WINDOW` cells
_MOST_STEPS_WITH_MAPS = 1000
_BATCH = 16
_MOST_OUTLINED = 8  # pictures in a batch
_PEAK_RATE = 6e-3
_DECAY = 0.01
_MOMENTUM = 0.1
_WINDOW = 16  # cells along the side of a crop, for pictures that are too large to take whole
_MOST_CELLS = 16 * 24
_REVISIONS = (0.4, 0.6, 0.8)  # the shares of the training at which the head revises its teacher
_SHARPNESS = 2.0
_AT_ONCE = 64


def train(network: MaskNetwork, lesson: Lesson, steps: int, seed: int, progress: Progress) -> None:
    """Lower `mask_loss` by AdamW, in one cycle of ``steps``."""
    examples = lesson.examples
    teacher_weight = lesson.teacher_weight
    device = examples.pixels.device
    rng = np.random.default_rng(seed)
    draws = Draws(seed, device)
    optimizer = torch.optim.AdamW(network.parameters(), _PEAK_RATE, weight_decay=_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _PEAK_RATE, steps + 1, pct_start=0.15)
    revisions = {round(share * steps) for share in _REVISIONS}
    drawn = upload(_draw_rows(examples, steps, rng), device)
    areas = examples.teacher.sum((2, 3), dtype=torch.float32)[drawn].sum((0, 1))
    # It is taken off in the loss only, so the head learns to make up for it.
    handicap = lifts_against_none(areas).log()[:, None, None]
    norms = [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)]
    network.train()
    with (
        whitened(network.first_layer, examples.pixels),
        progress_bar(steps, "learning masks", progress, "step") as bar,
    ):
        for step, rows in enumerate(drawn):
            if step in revisions:
                examples = examples._replace(teacher=_revised_teacher(network, lesson))
                teacher_weight = 1.0
            batch = augmented(_batch(examples, rows, rng), lesson.paint_glass, draws)
            for norm in norms:  # so that their running statistics owe nothing to their starting values
                norm.momentum = max(_MOMENTUM, 1 / (step + 1))
            optimizer.zero_grad()
            mask_loss(network(batch.pixels, batch.maps) - handicap, batch, teacher_weight).backward()
            optimizer.step()
            schedule.step()
            bar.update()
    network.requires_grad_(False).eval()


def default_steps(examples: Examples) -> int:
    """More steps for more pictures, up to what two cores do in about half a minute."""
    count, channels, rows, columns = examples.maps.shape
    cells = _WINDOW**2 if rows * columns > _MOST_CELLS else max(rows * columns, _WINDOW**2)
    most = _MOST_STEPS_WITH_MAPS if channels else _MOST_STEPS
    return min(_STEPS_PER_PICTURE * count, most * _WINDOW**2 // cells)


@torch.no_grad()
def _revised_teacher(network: MaskNetwork, lesson: Lesson) -> Tensor:
    """The head's answers on the unchanged pictures, joined with the regions', among the allowed columns."""
    examples = lesson.examples
    network.eval()
    answers = []
    for span in spans(len(examples.pixels), _AT_ONCE):
        pixels = examples.pixels[span].float() / 255
        maps = examples.maps[span].float()
        turned = network(pixels.flip(2, 3), maps.flip(2, 3)).flip(2, 3)
        logits = (network(pixels, maps) + turned) / 2
        logits += lesson.teacher_power * examples.teacher[span].float().clamp_min(1e-3).log()
        answers.append((_SHARPNESS * logits).masked_fill(~examples.allowed[span], -1e4).softmax(1).half())
    network.train()
    return torch.cat(answers)


def _draw_rows(examples: Examples, steps: int, rng: np.random.Generator) -> np.ndarray:
    """``(steps, batch)`` pictures. Rare mixes of terms come more often, and outlined ones in each batch."""
    terms = examples.allowed[:, :-1, 0, 0].cpu().numpy()
    _, mixes, counts = np.unique(terms, axis=0, return_inverse=True, return_counts=True)
    chances = counts[mixes.ravel()] ** -0.5
    rows = rng.choice(len(terms), (steps, _BATCH), p=chances / chances.sum())
    outlined = np.flatnonzero(examples.outlines.flatten(1).any(1).cpu().numpy())
    # If a very few filled half of each batch, the head would learn their stain in place of their tissue.
    places = min(_MOST_OUTLINED, math.ceil(1.5 * math.sqrt(len(outlined))))
    rows[:, :places] = rng.choice(outlined, (steps, places))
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
