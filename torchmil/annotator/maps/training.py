"""Fit a `MaskModel`: first the classifier of instances, and then the head on cells."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmil.annotator.familiarity import KnownInstances
from torchmil.annotator.maps.examples import (
    Case,
    fit_encoder,
    make_examples,
    shown_images,
    shown_tiles,
)
from torchmil.annotator.maps.head import RATE, Examples, Head, head_labels, mask_loss, train, vote_loss
from torchmil.annotator.maps.instance_classifier import Evidence, InstanceClassifier, train_classifier
from torchmil.annotator.maps.mask_model import MaskModel, MaskSettings
from torchmil.annotator.maps.self_training import self_train
from torchmil.annotator.maps.survey import survey
from torchmil.annotator.maps.voting import Vote
from torchmil.core.bags import Bags
from torchmil.core.devices import Draws, full_precision, upload
from torchmil.core.layouts import Tiles
from torchmil.core.progress import Progress
from torchmil.learners.common.base import Learner

_MOST_STEPS = 300  # in which the head learns to vote
_STEPS_PER_PICTURE = 4
_CONTEXT = 0.5  # see `InstanceClassifier`
_TERMS_AT_HALF_POWER = 8  # of a head on filters alone
_LEAST_POWER = 0.25  # below which it is not worth training
_PRIOR_POWER = 0.3  # at least, where the regions teach


class MaskTraining(NamedTuple):
    """What the masks take from the rest of a fit.

    Attributes:
        networks: whether the instances' features come from a network.
        folds: for each case, the fold in which the head's vote is tested.
        steps: in which the head learns to draw, or None to suit the data.
        vote: the model's, if it has one already. The masks then start from its head.
        is_first: whether the model has no masks yet. Only then may its ``regions`` learn what is blank.
    """

    learner: Learner
    terms: list[str]
    regions: KnownInstances | None
    networks: bool
    folds: np.ndarray
    steps: int | None
    seed: int
    progress: Progress
    vote: Vote | None = None
    is_first: bool = False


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
    are_tiles = isinstance(cases[0].view.layout, Tiles)
    settings, shows_none, filled, always_has_tissue = survey(
        cases, training.terms, training.learner.task.exclusive
    )
    if always_has_tissue and training.is_first and training.regions is not None:
        training.regions.learn_blanks(Bags.cat([case.bag for case in cases]), filled)
    classifier, labels = _fit_classifier(cases, shows_none, filled, training)
    rng = np.random.default_rng(training.seed)
    with_head = _with_head(settings, cases, training)
    if with_head is None:
        return Fitted(MaskModel(settings, classifier))
    vote = training.vote
    if vote is not None:  # the two share their cells
        with_head = replace(with_head, zoom=vote.settings.zoom, maps=vote.settings.maps)
    shown = list(shown_tiles(cases, labels, rng) if are_tiles else shown_images(cases, labels, with_head))
    if not shown:
        return Fitted(MaskModel(replace(settings, lacks_pictures=not are_tiles), classifier))

    device = classifier.bias.device
    encoder = fit_encoder(shown, with_head, device) if vote is None else copy.deepcopy(vote.encoder)
    y = np.array(
        [np.where(case.required & (not are_tiles), 1, np.where(case.allowed, np.nan, 0)) for case in cases]
    )
    truth, allowed = head_labels(
        torch.from_numpy(y).float(), with_head.healthy, with_head.background or are_tiles
    )
    # Regions are too coarse to teach where a finding is.
    teaches = not with_head.background
    examples = make_examples(
        shown, truth.numpy(), allowed.numpy(), training.folds, teaches, with_head, encoder, rng
    )
    head = Head(len(encoder.axes), allowed.shape[1]).to(device)
    draws = Draws(training.seed, device)
    head.initialize(with_head.background, draws)
    steps = min(_MOST_STEPS, max(_MOST_STEPS // 2, _STEPS_PER_PICTURE * len(shown)))
    voter = votes = None
    if vote is not None:
        head.load_state_dict(vote.head.state_dict())
    elif not are_tiles:  # a slide's terms say next to nothing of one tile
        train(head, examples, vote_loss, steps, RATE, training.seed, training.progress)
        voter = copy.deepcopy(head)
        votes = dict(zip([each.case for each in shown], _held_out_votes(voter, examples)))
    model = MaskModel(with_head, classifier, encoder, head)
    if teaches:  # what tells a picture's terms is a poor start for sharing out all of it
        head.initialize(are_tiles, draws)
        train(head, examples, mask_loss, training.steps or 2 * steps, RATE, training.seed, training.progress)
    else:
        self_train(model, shown, examples, training.steps or steps, training.seed, training.progress)
    return Fitted(model, voter, votes)


def _held_out_votes(head: Head, examples: Examples) -> Iterator[Tensor]:
    for cells, fold in zip(examples.cells[:1].split(examples.sizes.tolist(), 1), examples.folds.tolist()):
        yield head.votes(cells.float(), torch.ones_like(cells[..., 0], dtype=torch.bool))[0, fold]


def _fit_classifier(
    cases: Sequence[Case], background: bool, filled: Tensor, training: MaskTraining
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
    # A few places without a term would otherwise take the term from all that are like them.
    if not background:
        outlined *= outlined[:, -1:] == 0
    evidence = Evidence(
        upload(allowed, bags.device),
        upload(required, bags.device),
        upload(outlined, bags.device),
        torch.cat([case.scores for case in cases]).to(bags.device),
        upload(filled, bags.device),
    )
    weight, bias, labels = train_classifier(bags, evidence, training.networks)
    return InstanceClassifier(scaling | {"weight": weight, "bias": bias}), bags.split(labels)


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
