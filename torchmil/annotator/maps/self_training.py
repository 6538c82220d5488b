"""A head of findings learns again from the masks that it draws.

Those follow the pictures' edges, and so hold all of a lesion of which the head knew only a part.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage, special
from torch import Tensor

from torchmil.annotator.maps.blank import blank_places
from torchmil.annotator.maps.edges import fill_gaps
from torchmil.annotator.maps.examples import Shown, novelty
from torchmil.annotator.maps.head import RATE, Examples, Head, mask_loss, permission_loss, train
from torchmil.annotator.maps.mask_model import FINER, Calls, MaskModel, shrunk
from torchmil.core.devices import to_numpy, upload
from torchmil.core.progress import Progress
from torchmil.kernels.cells import dilated, resized

_ROUNDS = 3
_CORRECTING_ROUNDS = 2
_MISTAKES = 0.5  # of the outlined cells of a step, that are drawn by the head's error
_WIDELY = 0.2  # of the cells of all findings, that the outlines must clear to be followed all the way
_HALF_WAY = 3  # outlined pictures
_TIGHTNESSES = (0.0, 0.3, 0.5, 0.65)
_LEAST_GAIN = 0.05  # in Dice, of which a tighter cut must be 99% sure
_FAIR_DICE = 0.6  # which scribbles never reach
_LOW_RATE = 0.004  # low, so that the head keeps the specks that it knows
_MOST_MASKS = 110  # with a finding, in each round
_CELLS = 512  # of each mask, that teach
_FAVOUR = 0.3  # for a small finding's cells: their chance falls with this power of its area
_BODY = 3  # cells across a finding that is not thin
_SURE = 6.0  # a difference of logits
_FLOODED = 3  # times the usual area of its terms, from which on a broad mask does not teach
_JUDGED = 64  # pictures, of which those with a finding tell whether findings are scattered
_SCATTERED = 1.6  # times their area, that they take once their gaps are filled
_FEWEST_SPOTS = 3  # in a picture, so that a line or a second spot does not count
_BROAD = 0.25  # of its pictures, from which on a finding is a tissue that whole regions show


def self_train(
    model: MaskModel, shown: Sequence[Shown], examples: Examples, steps: int, seed: int, progress: Progress
) -> None:
    """Train the model's head for that many steps in all. The masks are drawn anew for each round.

    Outlines come in only in two further rounds, since more would amplify the whims of a few.
    If the findings turn out to be broad, the regions get a full say in the model's masks.
    """
    assert isinstance(model.head, Head)
    rng = np.random.default_rng(seed)
    per_round = math.ceil(steps / _ROUNDS)
    cleared = torch.zeros_like(examples.novelty, dtype=torch.bool)
    if _are_scattered(model, shown, examples, cleared):
        model.settings = replace(model.settings, scattered=True)
    for _ in range(_ROUNDS):
        taught, area = _taught_by_masks(model, shown, examples._replace(outlined_pictures=0), cleared, rng)
        train(model.head, taught, mask_loss, per_round, _LOW_RATE, seed, progress)
    if examples.outlined_pictures:
        area = _correct(model, shown, examples, area, per_round, seed, progress, rng)
    if area > _BROAD:
        model.settings = replace(model.settings, prior_power=1.0)


def _correct(
    model: MaskModel,
    shown: Sequence[Shown],
    examples: Examples,
    area: float,
    steps: int,
    seed: int,
    progress: Progress,
    rng: np.random.Generator,
) -> float:
    """Train the head on the outlines too. Takes and returns the mean share that a finding has."""
    assert isinstance(model.head, Head)
    # The outlines may show that some novel looks are no finding.
    corrected = novelty(examples, examples.outlined[~examples.outlined_allowed[:, :-1].any(1)], rng)
    cleared = (examples.novelty > 0) & (corrected < 0)
    cells_of_findings = area * examples.sizes[to_numpy(examples.labels[:, -1]) != 0].sum()
    holds_widely = int(cleared.sum()) > _WIDELY * cells_of_findings
    if holds_widely:
        cleared = _with_borders(cleared, corrected > 0, shown, examples)
    uncorrected = copy.deepcopy(model.head)
    for _ in range(_CORRECTING_ROUNDS):
        taught, area = _taught_by_masks(model, shown, examples._replace(novelty=corrected), cleared, rng)
        train(
            model.head, _with_mistakes_first(model.head, taught, rng), mask_loss, steps, RATE, seed, progress
        )
    if not holds_widely:  # a few outlines then say little of the other pictures, so go only part of the way
        for weights, before in zip(model.head.parameters(), uncorrected.parameters()):
            weights.lerp_(before, _HALF_WAY / (examples.outlined_pictures + _HALF_WAY))
    _fit_tightness(model, shown, examples)
    return area


def _with_borders(cleared: Tensor, is_novel: Tensor, shown: Sequence[Shown], examples: Examples) -> Tensor:
    """The ``cleared`` cells and the novel ones beside them, which a scribble along the middle never shows."""
    near = []
    for each, cells in zip(shown, cleared.cpu().split(examples.sizes.tolist())):
        near.append(dilated(_on_grid(cells, each.used)[None, None].float(), 3)[0, 0][each.used] > 0)
    return cleared | is_novel & upload(torch.cat(near), cleared.device)


def _with_mistakes_first(head: Head, examples: Examples, rng: np.random.Generator) -> Examples:
    """The outlined cells, drawn again in favour of those that the head gets wrong."""
    log_p = head(examples.outlined.float()).mean(0).T.log_softmax(1)
    errors = to_numpy(1 - (-permission_loss(log_p, examples.outlined_allowed)).exp()).clip(0)
    chances = _MISTAKES * errors / max(errors.sum(), 1e-9) + (1 - _MISTAKES) / len(errors)
    rows = upload(rng.choice(len(chances), 4 * len(chances), p=chances / chances.sum()), log_p.device)
    return examples._replace(
        outlined=examples.outlined[rows], outlined_allowed=examples.outlined_allowed[rows]
    )


def _fit_tightness(model: MaskModel, shown: Sequence[Shown], examples: Examples) -> None:
    """Cut nearer to the peak if that fits the outlines clearly better, as it does beside a shadow."""
    pictures = [
        (
            each,
            _head_logits(model, examples, examples.rows_of(i), each.used),
            examples.allowed[i, :-1].cpu().float(),
        )
        for i, each in enumerate(shown)
        if each.marks is not None
    ][:_JUDGED]
    if len(pictures) < 2:
        return
    rows = []
    for tightness in _TIGHTNESSES:
        model.settings = replace(model.settings, tightness=tightness)
        rows.append([_dice(model, *each) for each in pictures])
    dice = np.array(rows)
    best = int(dice.mean(1).argmax())
    gains = dice[best] - dice[0]
    sure_gain = gains.mean() - special.stdtrit(len(gains) - 1, 0.99) * gains.std(ddof=1) / len(gains) ** 0.5
    is_better = sure_gain > _LEAST_GAIN and dice[best].mean() > _FAIR_DICE
    model.settings = replace(model.settings, tightness=_TIGHTNESSES[best if is_better else 0])


def _dice(model: MaskModel, shown: Shown, logits: Tensor, terms: Tensor) -> float:
    """Of an outlined picture's mask, for any finding."""
    assert shown.marks is not None
    found = 1 - _mask(model, shown, logits, terms)[-1]
    marked = (shown.marks >= 0) & (shown.marks < len(terms)) & (shown.marks != model.settings.healthy)
    true = F.adaptive_avg_pool2d(torch.from_numpy(marked)[None].float(), (found.shape[0], found.shape[1]))[0]
    return float(2 * found.minimum(true).sum() / (found.sum() + true.sum()).clamp_min(1e-6))


def _are_scattered(model: MaskModel, shown: Sequence[Shown], examples: Examples, cleared: Tensor) -> bool:
    """Whether the findings are spots that lie all over their pictures, as crowded nuclei do."""
    labels = examples.labels.cpu()
    measures = []
    for i in np.flatnonzero(labels[:, -1] == 1)[:: 1 + len(labels) // _JUDGED]:
        logits = _logits(model, examples, cleared, examples.rows_of(i), shown[i].used)
        found = 1 - _mask(model, shown[i], logits, labels[i, :-1].nan_to_num(1))[None, -1:]
        spots = resized(found, *(FINER * side for side in found.shape[2:])) > 0.5
        count = ndimage.label(spots[0, 0].numpy())[1]
        measures.append([count, float(spots.float().mean()), float(fill_gaps(spots.float()).mean())])
    count, area, filled = np.mean(measures or [[0, 0, 0]], 0)
    return bool(count >= _FEWEST_SPOTS and filled > max(_BROAD, _SCATTERED * area))


def _taught_by_masks(
    model: MaskModel, shown: Sequence[Shown], examples: Examples, cleared: Tensor, rng: np.random.Generator
) -> tuple[Examples, float]:
    """Some of the examples with the model's masks as their teacher, and the mean share that a finding takes.

    A speck or a crack would only be blurred by its mask. So where a term's masks are mostly thin, the
    head's own probabilities stand in for the thin ones. A mask that has flooded its picture is set aside, or
    each round would flood more.
    """
    labels = examples.labels.cpu().nan_to_num(1)
    with_finding = rng.permutation(np.flatnonzero(labels[:, -1] == 1))
    without = rng.permutation(np.flatnonzero(labels[:, -1] == 0))
    share = min(1, _MOST_MASKS / max(1, len(with_finding)))
    chosen = np.concatenate([each[: math.ceil(share * len(each))] for each in (with_finding, without)])
    terms = labels[chosen, :-1]
    logits = [_logits(model, examples, cleared, examples.rows_of(i), shown[i].used) for i in chosen]
    masks = [_mask(model, shown[i], *rest) for i, *rest in zip(chosen, logits, terms)]
    is_thin = torch.stack([F.max_pool2d(mask[-1:], _BODY, 1, _BODY // 2).min() >= 0.5 for mask in masks])
    is_thin &= terms[:, terms[is_thin].sum(0) > terms.sum(0) / 2].any(1)

    areas = torch.stack([1 - mask[-1].mean() for mask in masks])
    usual = areas[:, None].where(terms > 0, torch.nan).nanmedian(0).values.nan_to_num()
    teaching = np.flatnonzero(areas <= (_FLOODED * (terms * usual).sum(1)).clamp_min(_BROAD))

    rows = []
    teacher = []
    for row, i in zip(teaching, chosen[teaching]):
        lacking = F.pad(terms[row] == 0, (0, 1))[:, None, None]
        shares = logits[row].masked_fill(lacking, -torch.inf).softmax(0) if is_thin[row] else masks[row]
        shares = shares[:, shown[i].used].T
        columns = shares.argmax(1).numpy()
        chances = np.bincount(columns)[columns] ** -_FAVOUR
        sample = rng.choice(len(shares), _CELLS, p=chances / chances.sum())
        rows.append(examples.rows_of(i).start + sample)
        teacher.append(shares[sample])
    chosen = chosen[teaching]
    kept = upload(chosen, model.device)
    taught = examples._replace(
        cells=examples.cells[:, upload(np.concatenate(rows), model.device)],
        sizes=np.full(len(chosen), _CELLS),
        labels=examples.labels[kept],
        allowed=examples.allowed[kept],
        folds=examples.folds[chosen],
        teacher=upload(torch.cat(teacher), model.device),
    )
    return taught, float(areas[terms.any(1)].mean().nan_to_num())


def _head_logits(model: MaskModel, examples: Examples, rows: slice, used: Tensor) -> Tensor:
    """``(K, rows, columns)`` for one picture. A cell that is not ``used`` is none."""
    assert model.head is not None
    found = model.head(examples.cells[0, rows].float()).mean(0).cpu()
    logits = found.new_zeros(len(found), *used.shape)
    logits[-1] = _SURE
    logits[:, used] = found
    return logits


def _logits(model: MaskModel, examples: Examples, cleared: Tensor, rows: slice, used: Tensor) -> Tensor:
    """``(K, rows, columns)``. What is novel belongs to the finding, even if the vote had no need of it.

    So does what a novel border encloses. A cell that the outlines have ``cleared`` is none.
    """
    logits = _head_logits(model, examples, rows, used)
    is_novel = _on_grid(examples.novelty[rows] > 0, used)
    is_novel = torch.from_numpy(ndimage.binary_fill_holes(is_novel.numpy())) & used
    best_term = logits[:-1].amax(0)
    logits[-1] = logits[-1].minimum(best_term - _SURE).where(is_novel, logits[-1])
    logits[-1] = (best_term + _SURE).where(_on_grid(cleared[rows], used), logits[-1])
    return logits


def _on_grid(marks: Tensor, used: Tensor) -> Tensor:
    """``(rows, columns)`` booleans, from those of a picture's ``used`` cells."""
    return torch.zeros_like(used).masked_scatter(used, marks.cpu())


def _mask(model: MaskModel, shown: Shown, logits: Tensor, terms: Tensor) -> Tensor:
    """``(K, rows, columns)``: the columns' shares of each cell, in the mask of a picture with those terms."""
    small = shrunk(shown.picture.pixels, model.settings.zoom)
    blank = blank_places(small, model.settings.blank)
    padding = shown.picture.padding(small.shape[2:])
    calls = Calls(terms[None], terms[None] > 0)
    scores = model.findings(resized(logits[None], *small.shape[2:]), small, blank, padding, calls)[0]
    return F.avg_pool2d(F.one_hot(scores.max(0).indices, len(logits)).movedim(-1, 0).float(), FINER)
