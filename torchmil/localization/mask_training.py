"""Fit a `MaskModel`: first the classifier of instances, and then the head, which that one teaches."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmil.bags import Bags
from torchmil.bags.layouts import RegionMap, Tiles
from torchmil.extraction import View
from torchmil.features.glass import white_and_stained
from torchmil.learners.core.base import Learner
from torchmil.localization.head.backbone_maps import MapProjection
from torchmil.localization.head.examples import Lesson
from torchmil.localization.head.training import default_steps, train
from torchmil.localization.instance_classifier import Evidence, InstanceClassifier, train_classifier
from torchmil.localization.lessons.cases import Case
from torchmil.localization.lessons.glass import with_bare_glass
from torchmil.localization.lessons.pictures import image_examples, tile_examples
from torchmil.localization.mask_model import MaskModel, MaskSettings
from torchmil.localization.region_model import RegionModel, is_glass
from torchmil.runtime import full_precision, upload
from torchmil.runtime.draws import seeded
from torchmil.runtime.progress import Progress

_WIDTH = 32
_SIDES = (64, 128)  # the least and the most pixels at which the head sees an image's shorter side
_CONTEXT = 0.5  # see `InstanceClassifier`
_TEACHER_PER_TERM = 0.1  # an image's terms alone say less of each cell, the more terms there are
_TEACHER_POWER = 0.5
_LESS_TRUST = 0.3  # in a backbone's regions, which are coarse, and in any regions once there are outlines
_CHANNELS_PER_COLUMN = 16
_MOST_CHANNELS = 128
_LEAST_TERMLESS = 0.05  # of the images; a stray few without terms do not show that there is a background
_BLANK = 0.98
_FEW_TERMS = 3  # up to this many, a head on bare pixels counts in full
_TERMS_AT_HALF_WEIGHT = 8
_WEAK_PRIOR = 0.15  # among so few terms, and no background, the head is far surer than the regions
_LEAST_WEIGHT = 0.25  # below which it is not worth training


class Training(NamedTuple):
    """What the masks take from the rest of a fit.

    Attributes:
        networks: whether the instances' features come from a network.
        steps: of the head's training, or None to suit the data.
    """

    learner: Learner
    regions: RegionModel | None
    networks: bool
    steps: int | None
    seed: int
    progress: Progress


@full_precision
def fit_mask_model(cases: Sequence[Case], training: Training) -> MaskModel:
    """Without pixels, or with no steps, the model is the classifier alone."""
    with torch.no_grad():
        classifier, labels, allowed = _fit_classifier(cases, training)
    settings = MaskSettings(_scale(cases))
    pictured = [i for i, case in enumerate(cases) if _has_pixels(case)]
    if not pictured or training.steps == 0:
        return MaskModel(settings, classifier).eval()
    shown = [cases[i] for i in pictured]
    model = _fit_head(settings, classifier, shown, [labels[i] for i in pictured], allowed[pictured], training)
    return (model or MaskModel(settings, classifier)).eval()


def _fit_classifier(
    cases: Sequence[Case], training: Training
) -> tuple[InstanceClassifier, list[Tensor], Tensor]:
    """The classifier, its labels for each case's instances, and the ``(cases, K)`` allowed columns."""
    centre = training.learner.centre_.float()
    factor = (training.learner.factor_ if training.regions is None else training.regions.factor).float()
    background = _has_background(cases)
    # Against "none", a context would let the healthy part of an image borrow from the lesion beside it.
    context = 0.0 if background or training.networks else _CONTEXT
    scaling = {"centre": centre, "factor": factor, "context": centre.new_tensor(context)}
    bags = InstanceClassifier(scaling).inputs(Bags.cat([case.bag for case in cases]))
    allowed = np.array([[*case.allowed, background or not case.allowed.any()] for case in cases], np.float32)
    required = np.array([[*case.required, False] for case in cases], np.float32)
    outlined = np.concatenate([case.outlined for case in cases])
    evidence = Evidence(
        upload(allowed, bags.device),
        upload(required, bags.device),
        upload(outlined, bags.device),
        torch.cat([case.scores for case in cases]).to(bags.device),
    )
    weight, bias, labels = train_classifier(bags, evidence, training.networks)
    classifier = InstanceClassifier(scaling | {"weight": weight, "bias": bias})
    return classifier, bags.split(labels), evidence.allowed


def _has_background(cases: Sequence[Case]) -> bool:
    """Whether more than glass may have no term. It may on any slide, and where labels or outlines show it."""
    if len(cases[0].allowed) == 1 or isinstance(cases[0].view.layout, Tiles):
        return True
    termless = 0
    for case in cases:
        solid = ~is_glass(case.bag)[:, 0].cpu().numpy()
        if (case.outlined[solid, -1] > 0.5).any():
            return True
        if solid.any() and not case.allowed.any() and not _is_blank(case):
            termless += 1
    return termless >= _LEAST_TERMLESS * len(cases)


def _is_blank(case: Case) -> bool:
    """Whether an image is white but for some dust."""
    if case.view.picture is None:
        return False
    white, _ = white_and_stained(case.view.picture.pixels()[None])
    return bool(white.float().mean() > _BLANK)


def _has_pixels(case: Case) -> bool:
    layout = case.view.layout
    return layout.slide is not None if isinstance(layout, Tiles) else case.view.picture is not None


def _scale(cases: Sequence[Case]) -> float:
    """The head sees the usual image at a quarter of its own size, within bounds."""
    layouts = [case.view.layout for case in cases if isinstance(case.view.layout, RegionMap)]
    if not layouts:
        return 1.0
    own, working = np.median([[min(layout.size), min(layout.ids.shape)] for layout in layouts], 0)
    return float(min(1, np.clip(own / 4, *_SIDES) / working))


def _with_head(settings: MaskSettings, view: View, allowed: Tensor) -> MaskSettings:
    """The settings with a head, which counts for less the more terms it must tell from bare pixels."""
    terms = allowed.shape[1] - 1
    few_terms = terms <= _FEW_TERMS
    weight = 1.0 if view.cells or few_terms else 1 / (1 + (terms / _TERMS_AT_HALF_WEIGHT) ** 2)
    has_background = bool(allowed[:, -1].all())
    prior_power = _WEAK_PRIOR if few_terms and not has_background else settings.prior_power
    return replace(settings, width=_WIDTH, weight=weight, prior_power=prior_power)


def _fit_projection(settings: MaskSettings, cases: Sequence[Case], allowed: Tensor) -> MapProjection | None:
    """None unless the cases are images with a backbone's maps."""
    first = cases[0].view
    if not first.cells or not isinstance(first.layout, RegionMap):
        return None
    maps = [case.view.cells or {} for case in cases]
    channels = min(_MOST_CHANNELS, _CHANNELS_PER_COLUMN * allowed.shape[1])
    return MapProjection.fit(maps, settings.grid(*first.layout.ids.shape), channels, allowed.device)


def _make_lesson(
    model: MaskModel, cases: Sequence[Case], labels: Sequence[Tensor], allowed: Tensor, training: Training
) -> Lesson | None:
    """None if the slides have gone."""
    if isinstance(cases[0].view.layout, Tiles):
        examples = tile_examples(model, cases, labels, allowed, np.random.default_rng(training.seed))
        trust = 1.0
        teacher_weight = 1.0  # a slide's terms say next to nothing of one tile
    else:
        examples = image_examples(model, cases, labels, allowed)
        trust = _LESS_TRUST if training.networks or any(case.drawn for case in cases) else 1.0
        # Images without terms pull every cell towards none, and the teacher has to match them.
        termless = float((allowed[:, :-1].sum(1) == 0).float().mean())
        teacher_weight = trust * max(_TEACHER_PER_TERM * (allowed.shape[1] - 1), termless)
    if examples is None:
        return None
    glass_counts = training.regions is not None and bool(training.regions.glass_counts)
    examples, glass_is_none = with_bare_glass(examples, glass_counts)
    return Lesson(examples, teacher_weight, trust * _TEACHER_POWER, glass_is_none)


def _fit_head(
    settings: MaskSettings,
    classifier: InstanceClassifier,
    cases: Sequence[Case],
    labels: Sequence[Tensor],
    allowed: Tensor,
    training: Training,
) -> MaskModel | None:
    """None if the head is not worth training, or if the slides have gone."""
    settings = _with_head(settings, cases[0].view, allowed)
    asked_for = training.steps is not None or any(case.drawn for case in cases)
    if settings.weight < _LEAST_WEIGHT and not asked_for:
        return None
    projection = _fit_projection(settings, cases, allowed)
    with seeded(training.seed), torch.device("cpu"):
        model = MaskModel(settings, classifier, projection)
    lesson = _make_lesson(model.to(allowed.device), cases, labels, allowed, training)
    if lesson is None:
        return None
    model.settings = replace(settings, glass_is_none=lesson.paint_glass)
    steps = training.steps or default_steps(lesson.examples)
    assert model.network is not None
    with torch.enable_grad():
        train(model.network, lesson, steps, training.seed, training.progress)
    return model
