"""Fit a `MaskModel`: first the classifier of instances, and then the head on cells."""

import copy
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from torchmil.annotator.familiarity import KnownInstances, is_glass
from torchmil.annotator.maps.blank import blank_places, termless_kinds
from torchmil.annotator.maps.cells import resized
from torchmil.annotator.maps.examples import (
    Case,
    Shown,
    fit_projection,
    make_examples,
    shown_images,
    shown_tiles,
    with_outlined_none,
)
from torchmil.annotator.maps.head import Examples, Head, mask_loss, train, vote_loss
from torchmil.annotator.maps.instance_classifier import Evidence, InstanceClassifier, train_classifier
from torchmil.annotator.maps.mask_model import FINER, MaskModel, MaskSettings, map_grid
from torchmil.core.bags import Bags
from torchmil.core.devices import Draws, full_precision, upload
from torchmil.core.layouts import RegionMap, Tiles
from torchmil.core.progress import Progress
from torchmil.extraction.features.glass import white_and_stained
from torchmil.io.labels.cells import term_key
from torchmil.learners.common.base import Learner

# A head of findings learns again from the masks that it draws.
# Those follow the pictures' edges, and so hold all of a lesion of which the head knew only a part.

_ROUNDS = 3
_RATE = 0.01
_LOW_RATE = 0.004  # low, so that the head keeps the specks that it knows
_MOST_MASKS = 110  # with a finding, in each round
_CELLS = 512  # of each mask, that teach
_FAVOUR = 0.3  # for a small finding's cells: their chance falls with this power of its area
_BODY = 3  # cells across a finding that is not thin
_SURE = 6.0  # a difference of logits
_BROAD = 0.25  # of its pictures, from which on a finding is a tissue that whole regions show


def self_train(
    model: MaskModel, shown: Sequence[Shown], examples: Examples, steps: int, seed: int, progress: Progress
) -> None:
    """Train the model's head for that many steps in all. The masks are drawn anew for each round.

    Outlines come in only in one further round, since more would amplify the whims of a few.
    If the findings turn out to be broad, the regions get a full say in the model's masks.
    """
    assert isinstance(model.head, Head)
    rng = np.random.default_rng(seed)
    per_round = math.ceil(steps / _ROUNDS)
    area = 0.0
    for _ in range(_ROUNDS):
        taught, area = _taught_by_masks(model, shown, examples._replace(outlined_pictures=0), rng)
        train(model.head, taught, mask_loss, per_round, _LOW_RATE, seed, progress)
    if examples.outlined_pictures:
        taught, area = _taught_by_masks(model, shown, with_outlined_none(examples, rng), rng)
        train(model.head, taught, mask_loss, 2 * per_round, _RATE, seed, progress)
    if area > _BROAD:
        model.settings = replace(model.settings, prior_power=1.0)


def _taught_by_masks(
    model: MaskModel, shown: Sequence[Shown], examples: Examples, rng: np.random.Generator
) -> tuple[Examples, float]:
    """Some of the examples with the model's masks as their teacher, and the mean share that a finding takes.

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
    taught = examples._replace(
        cells=cells,
        labels=examples.labels[kept],
        allowed=examples.allowed[kept],
        folds=examples.folds[chosen],
        teacher=teacher,
        novelty=[],
    )
    areas = [1 - float(mask[-1].mean()) for mask, has in zip(masks, terms) if has.any()]
    return taught, sum(areas) / max(1, len(areas))


def _logits(model: MaskModel, examples: Examples, picture: int, used: Tensor) -> Tensor:
    """``(K, rows, columns)``. What is novel belongs to the finding, even if the vote had no need of it.

    So does what a novel border encloses. A cell that the outlines have cleared is none.
    """
    assert model.head is not None
    found = model.head(examples.cells[picture][0].float()).mean(0).cpu()
    logits = found.new_zeros(len(found), *used.shape)
    logits[-1] = _SURE
    logits[:, used] = found
    novelty = torch.zeros_like(logits[0]).masked_scatter(used, examples.novelty[picture].cpu())
    is_novel = torch.from_numpy(ndimage.binary_fill_holes((novelty > 0).numpy())) & used
    best_term = logits[:-1].amax(0)
    logits[-1] = logits[-1].minimum(best_term - _SURE).where(is_novel, logits[-1])
    logits[-1] = (best_term + _SURE).where(novelty.isneginf(), logits[-1])
    return logits


def _mask(model: MaskModel, pixels: Tensor, logits: Tensor, terms: Tensor) -> Tensor:
    """``(K, rows, columns)``: the columns' shares of each cell, in the mask of a picture with those terms."""
    grid = map_grid(pixels.shape[1:], model.settings.zoom)
    small = resized(pixels, *grid).float()
    blank = blank_places(small, model.settings.blank)
    scores = model.findings(resized(logits, *grid), small, blank, terms, terms.nonzero()[:, 0].tolist())
    return F.avg_pool2d(F.one_hot(scores.argmax(0), len(logits)).movedim(-1, 0).float(), FINER)


# The whole fit.

_MOST_STEPS = 300  # in which the head learns to vote
_STEPS_PER_PICTURE = 4
_SMALL = 96  # pixels along the shorter side, below which pictures are enlarged
_CONTEXT = 0.5  # see `InstanceClassifier`
_LEAST_TERMLESS = 0.05  # of the images; a stray few without terms do not show that there is a background
_HEALTHY = r"(normal|healthy|negative|background|none|not?|ok|good|intact|clean)(\W.*|_.*)?|non\W?.+|0"
_BLANK = 0.98
_TERMS_AT_HALF_POWER = 8  # of a head on filters alone
_LEAST_POWER = 0.25  # below which it is not worth training
_PRIOR_POWER = 0.3  # at least, where the regions teach


class MaskTraining(NamedTuple):
    """What the masks take from the rest of a fit.

    Attributes:
        networks: whether the instances' features come from a network.
        folds: for each case, the fold in which the head's vote is tested.
        steps: in which the head learns to draw, or None to suit the data.
    """

    learner: Learner
    terms: list[str]
    regions: KnownInstances | None
    networks: bool
    folds: np.ndarray
    steps: int | None
    seed: int
    progress: Progress


class Fitted(NamedTuple):
    """A model, and its head as it was when it had learned to vote, with its votes on unseen pictures.

    Attributes:
        votes: ``(K,)`` by the position of each case that had a picture.
    """

    model: MaskModel
    voter: Head | None = None
    votes: dict[int, Tensor] | None = None


@full_precision
@torch.no_grad()
def fit_mask_model(cases: Sequence[Case], training: MaskTraining) -> Fitted:
    """Without pixels, or with no steps, the model is the classifier alone."""
    background = _has_background(cases)
    classifier, labels = _fit_classifier(cases, background, training)
    rng = np.random.default_rng(training.seed)
    are_tiles = isinstance(cases[0].view.layout, Tiles)
    settings = MaskSettings() if are_tiles else _settings_for_images(cases, background, training)
    with_head = _with_head(settings, cases, training)
    if with_head is None:
        return Fitted(MaskModel(settings, classifier))
    shown = list(shown_tiles(cases, labels, rng) if are_tiles else shown_images(cases, labels, with_head))
    if not shown:
        return Fitted(MaskModel(replace(settings, lacks_pictures=not are_tiles), classifier))

    projection = fit_projection(shown, with_head, classifier.bias.device)
    truth, allowed = _head_labels(cases, with_head, are_tiles)
    # Regions are too coarse to teach where a finding is.
    teaches = not with_head.background
    examples = make_examples(shown, truth, allowed, training.folds, teaches, with_head, projection, rng)
    head = Head(len(projection.axes), allowed.shape[1]).to(projection.axes.device)
    draws = Draws(training.seed, projection.axes.device)
    head.initialize(with_head.background, draws)
    steps = min(_MOST_STEPS, max(_MOST_STEPS // 2, _STEPS_PER_PICTURE * len(shown)))
    voter = votes = None
    if not are_tiles:  # a slide's terms say next to nothing of one tile
        train(head, examples, vote_loss, steps, _RATE, training.seed, training.progress)
        voter = copy.deepcopy(head)
        votes = dict(zip([each.case for each in shown], _held_out_votes(voter, examples)))
    model = MaskModel(with_head, classifier, projection, head)
    if teaches:  # what tells a picture's terms is a poor start for sharing out all of it
        head.initialize(are_tiles, draws)
        train(head, examples, mask_loss, training.steps or 2 * steps, _RATE, training.seed, training.progress)
    else:
        self_train(model, shown, examples, training.steps or steps, training.seed, training.progress)
    return Fitted(model, voter, votes)


def _held_out_votes(head: Head, examples: Examples) -> list[Tensor]:
    return [
        head.votes(cells[0].float())[fold] for cells, fold in zip(examples.cells, examples.folds.tolist())
    ]


def _fit_classifier(
    cases: Sequence[Case], background: bool, training: MaskTraining
) -> tuple[InstanceClassifier, list[Tensor]]:
    """The classifier, and its labels for each case's instances."""
    centre = training.learner.centre_.float()
    factor = (training.learner.factor_ if training.regions is None else training.regions.factor).float()
    # Against "none", a context would let the healthy part of an image borrow from the lesion beside it.
    context = 0.0 if background or training.networks else _CONTEXT
    scaling = {"centre": centre, "factor": factor, "context": centre.new_tensor(context)}
    bags = InstanceClassifier(scaling).inputs(Bags.cat([case.bag for case in cases]))
    allowed = np.array([[*case.allowed, background or not case.allowed.any()] for case in cases], np.float32)
    required = np.array([[*case.required, False] for case in cases], np.float32)
    outlined = np.concatenate([case.outlined for case in cases])
    if (
        not background
    ):  # a few places without a term would otherwise take the term from all that are like them
        outlined *= outlined[:, -1:] == 0
    evidence = Evidence(
        upload(allowed, bags.device),
        upload(required, bags.device),
        upload(outlined, bags.device),
        torch.cat([case.scores for case in cases]).to(bags.device),
    )
    weight, bias, labels = train_classifier(bags, evidence, training.networks)
    return InstanceClassifier(scaling | {"weight": weight, "bias": bias}), bags.split(labels)


def _has_background(cases: Sequence[Case]) -> bool:
    """Whether more than glass may have no term. It may on any slide, and where the labels show it."""
    if len(cases[0].allowed) == 1 or isinstance(cases[0].view.layout, Tiles):
        return True
    termless = sum(not case.allowed.any() and not _is_blank(case) for case in cases)
    return termless >= _LEAST_TERMLESS * len(cases)


def _is_blank(case: Case) -> bool:
    """Whether an image is white but for some dust."""
    if case.view.picture is None:
        return bool(is_glass(case.bag).all())
    white, _ = white_and_stained(case.view.picture.pixels()[None])
    return bool(white.float().mean() > _BLANK)


def _settings_for_images(cases: Sequence[Case], background: bool, training: MaskTraining) -> MaskSettings:
    shapes = [case.view.layout.ids.shape for case in cases if isinstance(case.view.layout, RegionMap)]
    zoom = 2 if np.median(np.min(shapes, 1)) < _SMALL else 1
    healthy = [i for i, term in enumerate(training.terms) if re.fullmatch(_HEALTHY, term_key(term))]
    has_healthy = training.learner.task.exclusive and len(healthy) == 1
    blank = _termless_blanks(cases, zoom)
    if training.regions is not None and training.regions.glass_counts:
        blank = [kind for kind in blank if kind != "white"]
    return MaskSettings(
        zoom, background=background or has_healthy, healthy=healthy[0] if has_healthy else None, blank=blank
    )


def _termless_blanks(cases: Sequence[Case], zoom: int) -> list[str]:
    """The kinds of blank that neither the labels nor the outlines give a term."""
    pictured = [(case, case.view.picture.pixels()) for case in cases if case.view.picture is not None]
    pictures = [resized(pixels, *map_grid(pixels.shape[1:], zoom)).float() for _, pixels in pictured]
    if not pictures:
        return []
    kinds = termless_kinds(pictures, np.array([case.required for case, _ in pictured]))
    for kind in list(kinds):
        marks = np.concatenate([_marks_on(case, small, kind) for (case, _), small in zip(pictured, pictures)])
        if ((marks >= 0) & (marks < len(cases[0].allowed))).sum() > len(marks) / 2:
            kinds.remove(kind)
    return kinds


def _marks_on(case: Case, small: Tensor, kind: str) -> np.ndarray:
    """The outlines' labels on one kind of blank."""
    if case.drawn is None or not isinstance(case.view.layout, RegionMap):
        return np.zeros(0)
    height, width = case.view.layout.size
    marks = case.drawn.draw((0, 0, width, height), small.shape[1:], (width, height))
    return marks[blank_places(small, [kind]).numpy()]


def _with_head(settings: MaskSettings, cases: Sequence[Case], training: MaskTraining) -> MaskSettings | None:
    """The settings with a head, or None if there is to be none.

    On filters alone it counts for less the more terms it must tell apart, since the regions then do better.
    """
    if training.steps == 0:
        return None
    maps = next((case.view.cells for case in cases if case.view.cells), {})
    # A convolutional network's last map is too coarse to place a term.
    names = [name for name in maps if name.startswith("stride")] or list(maps)
    power = 1.0 if names else 1 / (1 + (len(training.terms) / _TERMS_AT_HALF_POWER) ** 2)
    if power < _LEAST_POWER and training.steps is None and not any(case.drawn for case in cases):
        return None
    if training.steps is not None:  # a head with little training has little to say
        power *= min(1, training.steps / _MOST_STEPS)
    if not settings.background:
        return replace(settings, maps=names, head_power=power, prior_power=max(1 - power, _PRIOR_POWER))
    # Regions blur a finding, so they count only where the head knows less than they do.
    power = min(1, 2 * power)
    return replace(settings, maps=names, head_power=power, prior_power=1 - power)


def _head_labels(
    cases: Sequence[Case], settings: MaskSettings, are_tiles: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The ``labels`` and the ``allowed`` columns of `Examples`, with a row for each case."""
    allowed = np.array([case.allowed for case in cases])
    required = np.array([case.required & (not are_tiles) for case in cases])
    if settings.healthy is not None:
        allowed[:, settings.healthy] = required[:, settings.healthy] = False
    has_any = allowed.any(1, keepdims=True)
    labels = np.where(np.c_[required, required.any(1)], 1, np.where(np.c_[allowed, has_any], np.nan, 0))
    return labels.astype(np.float32), np.c_[allowed, ~has_any | settings.background | are_tiles]
