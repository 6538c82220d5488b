"""From the inputs' bags to confidences and annotations. Every command predicts through this."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmil.annotator.annotation import Annotation
from torchmil.annotator.maps.mask_model import MaskModel
from torchmil.annotator.maps.score_map import MapBatch
from torchmil.annotator.model import Model
from torchmil.core.bags import Bags, BagStore
from torchmil.core.devices import Array, to_numpy, upload
from torchmil.core.errors import InputError, listing
from torchmil.core.origin import Origin, check_bags
from torchmil.core.types import Record
from torchmil.extraction.stages import origin_of
from torchmil.extraction.views import Batch, View
from torchmil.inputs.base import Inputs
from torchmil.tasks import Survival
from torchmil.tasks.decoding import as_times


class Scores(NamedTuple):
    """What a model says of some bags.

    Attributes:
        confidences, instances: ``(B, T)`` and ``(instances, T)``.
        unfamiliar: which bags are unlike any in training. They get no call, so their confidences are NaN.
        prior: ``(instances, T + 1)`` for the masks, if the model has a `MaskModel`.
        logits: those of that model's head, by the bag's position, where the vote has left them.
    """

    confidences: np.ndarray
    instances: np.ndarray
    unfamiliar: np.ndarray
    prior: np.ndarray | None = None
    logits: Mapping[int, Tensor] = {}


class Predictor:
    """Runs a model's learner, and its model of regions, on bags.

    For an outcome, the confidences are the one column of the learner's ``predict_values``.

    Args:
        covariates: a row for each position of the inputs, if the model needs any.
    """

    def __init__(self, model: Model, covariates: np.ndarray | None = None) -> None:
        self.model = model
        self.task = model.kind
        self.covariates = covariates
        self._coverage: float | None = None
        self._times: Sequence[float] = ()

    def check(self, inputs: Inputs, batch: Batch) -> None:
        """Refuse bags of another width, and those that were made in another way."""
        width = self.model.learner_.n_features_in_
        if batch.bags.width != width:
            raise InputError(
                f"{inputs.where}: {inputs.names[batch.positions[0]]!r} has {batch.bags.width} features per "
                f"instance, but the model was fitted on {width}; give it inputs like its training inputs"
            )
        if not inputs.has_pixels:
            for position in batch.positions:
                check_bags(inputs.names[position], inputs.origin(position), self._origin)

    @cached_property
    def _origin(self) -> Origin:
        """How the model's training bags were made. An extractor tells that best."""
        extractor = self.model.extractor_
        return (self.model.origin_ or {}) if extractor is None else origin_of(extractor)

    def ask_for(self, coverage: float | None, times: Sequence[float] = ()) -> None:
        """Refuse decisions that the model cannot give, before any input is read.

        An outcome's answers will then have intervals of that coverage, or the survival at those times.
        """
        if times and self.model.task_ != Survival.name:
            raise InputError(f"`times` is for survival, and this model's task is {self.model.task_}")
        if coverage is not None or times:
            self.require_calibration()
        self._coverage = coverage
        self._times = as_times(times).tolist()
        nothing = np.zeros((0, len(self.model.terms_)))
        self.model.verdicts(nothing, coverage)
        if coverage is not None and not self.answer_columns(nothing):
            self.model.sets_from(nothing, coverage)

    def require_calibration(self) -> None:
        """Refuse if sets, intervals and curves would not hold for these inputs."""

    def answer_columns(self, confidences: np.ndarray) -> Record:
        """The headings of an outcome's answers, each with an entry per bag. Terms and classes have none.

        The first has the outcome's own name.
        """
        columns = self.model.learner_.decoder().columns(confidences, self._coverage, self._times)
        if not columns or self.model.terms_[0] in columns:
            return columns
        return {self.model.terms_[0]: columns.pop(next(iter(columns)))} | columns

    def _given(self, positions: list[int] | np.ndarray) -> dict[str, np.ndarray]:
        """The learner's further arguments for those inputs."""
        return {} if self.covariates is None else {"covariates": self.covariates[positions]}

    def confidences(self, bags: BagStore, positions: list[int] | np.ndarray) -> np.ndarray:
        """``(B, T)`` for bags in memory or on disk, without the work of scoring the instances."""
        return self._link(
            self.model.learner_.predict_values(bags, **self._given(positions)), self._unfamiliar(bags)
        )

    def confidences_of(self, batch: Batch) -> np.ndarray:
        """`confidences` of some inputs, of which each file is judged on its own."""
        found, _ = self._with_vote(self.confidences(batch.bags, batch.positions), batch, None)
        if any(view.parts for view in batch.views):
            found[self._unfamiliar_inputs(batch)] = np.nan
        return found

    def scores(self, batch: Batch) -> Scores:
        bags = batch.bags
        probabilities, instances = self.model.learner_.predict_with_instances(
            bags, **self._given(batch.positions)
        )
        instances, prior = locate(self.model, bags, batch.by_file, torch.as_tensor(instances))
        unfamiliar = self._unfamiliar_inputs(batch)
        confidences, logits = self._with_vote(
            self._link(probabilities, unfamiliar), batch, self.model.mask_model_
        )
        return Scores(
            confidences,
            to_numpy(instances).astype(np.float32),
            unfamiliar,
            None if prior is None else to_numpy(prior),
            logits,
        )

    def looks(self, batch: Batch) -> Tensor:
        """``(B, D)`` vectors that are close for bags that are alike."""
        return self.model.learner_.describe(batch.bags).cpu()

    def seen_in_training(self, batch: Batch) -> np.ndarray:
        """``(B,)`` booleans: whether the model was fitted on each bag, or on one of a patient's files."""
        learner = self.model.learner_
        seen = learner.recognizes(batch.bags)
        if any(view.parts for view in batch.views):
            seen[_owners_of_files(batch)[learner.recognizes(batch.by_file)]] = True
        return seen

    def annotate(self, inputs: Inputs, batches: Iterable[Batch]) -> Iterator[tuple[int, Annotation]]:
        """Each input's position and annotation."""
        for batch in batches:
            self.check(inputs, batch)
            found = self.scores(batch)
            seen = self.seen_in_training(batch)
            terms = self.model.ranked(found.confidences, self.model.decide(found.confidences))
            answers = self.answer_columns(found.confidences)
            coords = None if batch.bags.coords is None else to_numpy(batch.bags.coords)
            edges = [0, *batch.bags.host_sizes.cumsum()]
            maps = MapBatch()
            annotations = []
            for i, position in enumerate(batch.positions):
                rows = slice(edges[i], edges[i + 1])
                answer = Annotation(
                    inputs.names[position],
                    terms[i],
                    dict(zip(self.model.terms_, found.confidences[i].tolist())),
                    found.instances[rows] * (np.nan if found.unfamiliar[i] else 1),
                    None if coords is None else coords[rows],
                    seen_in_training=bool(seen[i]),
                    exclusive=self.task.exclusive,
                    unfamiliar=bool(found.unfamiliar[i]),
                    answer={name: column[i] for name, column in answers.items()} or None,
                )
                prior = None if found.prior is None else found.prior[rows]
                annotations.append(self._with_view(answer, batch.views[i], prior, maps, found.logits.get(i)))
            yield from zip(batch.positions, annotations)

    def _with_view(
        self,
        answer: Annotation,
        view: View,
        prior: np.ndarray | None,
        maps: MapBatch,
        logits: Tensor | None = None,
    ) -> Annotation:
        """Give an annotation, and each of its parts, the layout and the picture that its maps will need."""
        parts = []
        start = 0
        for name, size, part_view in view.parts:
            rows = slice(start, start + size)
            coords = None if answer.coords is None else answer.coords[rows]
            part = replace(answer, name=name, region_scores=answer.region_scores[rows], coords=coords)
            parts.append(self._with_view(part, part_view, None if prior is None else prior[rows], maps))
            start += size
        masks = None if answer.unfamiliar else self.model.mask_model_
        located = answer.locator_for(view, masks, prior, maps, logits)
        return replace(answer, layout=view.layout, source=view.picture, located=located, parts=tuple(parts))

    def _with_vote(
        self, confidences: np.ndarray, batch: Batch, masks: MaskModel | None
    ) -> tuple[np.ndarray, dict[int, Tensor]]:
        """The learner's confidences, joined with the map's vote if the model has one. No call stays so.

        With them come the logits for the ``masks``, as `Vote.of_batch` gives them.
        """
        if self.model.vote_ is None:
            return confidences, {}
        votes, logits = self.model.vote_.of_batch(batch, masks)
        known = upload(np.nan_to_num(confidences, nan=0.5), votes.device)
        joined = to_numpy(self.model.vote_(self.task, known, votes))
        return np.where(np.isnan(confidences), confidences, joined), logits

    def _link(self, probabilities: Array, unfamiliar: np.ndarray) -> np.ndarray:
        linked = self.task.link(torch.from_numpy(to_numpy(probabilities).astype(np.float32)))
        return np.where(unfamiliar[:, None], np.float32("nan"), linked.numpy())

    def _unfamiliar_inputs(self, batch: Batch) -> np.ndarray:
        """One strange slide could decide for its patient, so the patient then gets no call."""
        unfamiliar = self._unfamiliar(batch.bags)
        if self.model.known_regions is None and any(view.parts for view in batch.views):
            unfamiliar[_owners_of_files(batch)[self._unfamiliar(batch.by_file)]] = True
        return unfamiliar

    def _unfamiliar(self, bags: BagStore) -> np.ndarray:
        known = self.model.known_instances_
        return np.zeros(len(bags), dtype=bool) if known is None else known.unfamiliar(bags)


def locate(model: Model, bags: Bags, by_file: Bags, scores: Tensor) -> tuple[Tensor, Tensor | None]:
    """The ``instances`` and the ``prior`` of `Scores`, from the learner's scores of the instances."""
    regions = model.known_regions
    prior = None if model.mask_model_ is None else model.mask_model_.prior(by_file, regions)
    if regions is not None:
        neutral = model.kind.neutral  # which an unfamiliar region gets
        return neutral + regions.refine(bags, scores - neutral, prior), prior
    return scores if prior is None else (scores.to(prior.device) * prior[:, :-1]).sqrt(), prior


def _owners_of_files(batch: Batch) -> np.ndarray:
    return np.repeat(np.arange(len(batch.views)), [len(view.parts) for view in batch.views])


def warn_of_unfamiliar(names: list[str], total: int) -> None:
    if names:
        warnings.warn(
            f"no call for {len(names)} of {total}, which are blank or unlike the training inputs: "
            f"{listing(names)}",
            stacklevel=2,
        )
