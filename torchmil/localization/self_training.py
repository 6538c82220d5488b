"""A head of findings learns again from the masks that it draws.

Those follow the pictures' edges, and so hold all of a lesion of which the head knew only a part.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.localization.blank import blank_places
from torchmil.localization.cells import resized
from torchmil.localization.examples import Shown
from torchmil.localization.head import Examples, Head, mask_loss, train
from torchmil.localization.mask_model import FINER, MaskModel, map_grid
from torchmil.runtime import upload
from torchmil.runtime.progress import Progress

_ROUNDS = 3
_RATE = 0.004  # low, so that the head keeps the specks that it knows
_MOST_MASKS = 110  # with a finding, in each round
_CELLS = 512  # of each mask, that teach
_FAVOUR = 0.3  # for a small finding's cells: their chance falls with this power of its area
_BODY = 3  # cells across a finding that is not thin
_SURE = 6.0  # a difference of logits


def self_train(
    model: MaskModel, shown: Sequence[Shown], examples: Examples, steps: int, seed: int, progress: Progress
) -> None:
    """Train the model's head for that many steps in all. The masks are drawn anew for each round."""
    assert isinstance(model.head, Head)
    rng = np.random.default_rng(seed)
    for _ in range(_ROUNDS):
        taught = _taught_by_masks(model, shown, examples, rng)
        train(model.head, taught, mask_loss, math.ceil(steps / _ROUNDS), _RATE, seed, progress)


def _taught_by_masks(
    model: MaskModel, shown: Sequence[Shown], examples: Examples, rng: np.random.Generator
) -> Examples:
    """Some of the examples, with the model's masks as their teacher.

    A speck or a crack would only be blurred by its mask. So where a term's masks are mostly thin, the
    head's own probabilities stand in for the thin ones.
    """
    labels = examples.labels.cpu().nan_to_num(1)
    with_finding = rng.permutation(np.flatnonzero(labels[:, -1] == 1))
    without = rng.permutation(np.flatnonzero(labels[:, -1] == 0))
    share = min(1, _MOST_MASKS / max(1, len(with_finding)))
    chosen = np.concatenate([each[: math.ceil(share * len(each))] for each in (with_finding, without)])
    terms = labels[chosen, :-1]
    logits = [_logits(model, examples, i, shown[i].used) for i in chosen]
    masks = [_mask(model, shown[i].pixels, *rest) for i, *rest in zip(chosen, logits, terms)]
    is_thin = torch.stack([F.max_pool2d(mask[-1:], _BODY, 1, _BODY // 2).min() >= 0.5 for mask in masks])
    is_thin &= terms[:, terms[is_thin].sum(0) > terms.sum(0) / 2].any(1)

    cells = []
    teacher = []
    for row, i in enumerate(chosen):
        lacking = F.pad(terms[row] == 0, (0, 1))[:, None, None]
        shares = logits[row].masked_fill(lacking, -torch.inf).softmax(0) if is_thin[row] else masks[row]
        shares = shares[:, shown[i].used].T
        columns = shares.argmax(1).numpy()
        chances = np.bincount(columns)[columns] ** -_FAVOUR
        sample = rng.choice(len(shares), _CELLS, p=chances / chances.sum())
        cells.append(examples.cells[i][:, upload(sample, model.device)])
        teacher.append(shares[sample].to(model.device))
    kept = upload(chosen, model.device)
    return examples._replace(
        cells=cells,
        labels=examples.labels[kept],
        allowed=examples.allowed[kept],
        folds=examples.folds[chosen],
        teacher=teacher,
        novelty=[],
    )


def _logits(model: MaskModel, examples: Examples, picture: int, used: Tensor) -> Tensor:
    """``(K, rows, columns)``. A novel cell belongs to the finding, even if the vote had no need of it."""
    assert model.head is not None
    found = model.head(examples.cells[picture][0].float()).mean(0)
    surely_found = found[-1].minimum(found[:-1].amax(0) - _SURE)
    found[-1] = surely_found.where(examples.novelty[picture] > 0, found[-1])
    logits = torch.zeros(len(found), *used.shape, device="cpu", dtype=torch.float32)
    logits[-1] = _SURE
    logits[:, used] = found.cpu()
    return logits


def _mask(model: MaskModel, pixels: Tensor, logits: Tensor, terms: Tensor) -> Tensor:
    """``(K, rows, columns)``: the columns' shares of each cell, in the mask of a picture with those terms."""
    grid = map_grid(pixels.shape[1:], model.settings.zoom)
    small = resized(pixels, *grid).float()
    blank = blank_places(small, model.settings.blank)
    scores = model.findings(resized(logits, *grid), small, blank, terms, terms.nonzero()[:, 0].tolist())
    return F.avg_pool2d(F.one_hot(scores.argmax(0), len(logits)).movedim(-1, 0).float(), FINER)
