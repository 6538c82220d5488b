"""What a fitted Annotator is made of, how it gets from confidences to answers, and its model file."""

import copy
import re
from collections.abc import Sequence
from dataclasses import asdict
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.exceptions import NotFittedError
from torch import Tensor, nn

from torchmil.annotator.covariates import Covariate
from torchmil.annotator.exemplars import Exemplar
from torchmil.annotator.familiarity import KnownInstances, KnownPatients
from torchmil.annotator.maps.convolutional import ConvolutionalMasks
from torchmil.annotator.maps.mask_model import MaskModel, MaskSettings
from torchmil.annotator.maps.voting import Vote
from torchmil.core.devices import TensorState, to_numpy
from torchmil.core.errors import InputError, check_count, one_line
from torchmil.core.memory import is_out_of_memory
from torchmil.core.origin import Origin
from torchmil.core.progress import Progress
from torchmil.core.types import Record
from torchmil.extraction.extractor import Extractor
from torchmil.extraction.features.region_features import Features
from torchmil.extraction.stages import describe, restore
from torchmil.io.files import PathLike
from torchmil.io.model_files import read_model_file, within, write_model_file
from torchmil.io.slides.tiling import Tiling
from torchmil.learners import LEARNERS
from torchmil.learners.common.base import Learner
from torchmil.learners.common.state import restore_learner, warn_of_training_data
from torchmil.tasks import Classes, Task, Terms, task_named
from torchmil.tasks.conformal import conformal_cut, sensitive_thresholds
from torchmil.tasks.measures import is_called

_HELD_OUT = (
    "held-out scores, which this model lacks. "
    "Fit it again with the default learner, or with Ensemble([your learner])"
)


class Decision(TensorState):
    """From ``(B, T)`` confidences to the terms that they earn, as booleans."""

    thresholds: Tensor
    frequencies: Tensor

    def __init__(self, task: Task, thresholds: Tensor, frequencies: Tensor, top_k: int | None) -> None:
        super().__init__({"thresholds": thresholds, "frequencies": frequencies})
        self.task = task
        self.top_k = top_k

    def forward(self, confidences: Tensor) -> Tensor:
        if self.top_k is None:
            return self.task.decide(confidences, self.thresholds)
        return self.task.best(confidences, self.frequencies, self.top_k)


class Model:
    """The fitted side of an `Annotator`, whose docstring describes these attributes.

    One without an extractor takes bags, and no images.
    """

    learner_: Learner
    terms_: list[str]
    task_: str
    extractor_: Extractor | None = None
    origin_: Origin | None = None
    known_instances_: KnownInstances | None = None
    mask_model_: MaskModel | None = None  # without one, masks follow the learner's scores
    vote_: Vote | None = None
    exemplars_: Sequence[Exemplar] = ()
    patients_: KnownPatients | None = None
    covariates_: Sequence[Covariate] = ()
    by_threshold_: bool = False
    read_with_: Record | None = None  # as in `Labels`
    label_columns_: Sequence[str] = ()  # the same
    # The settings that hold after a fit too.
    seed: int = 0
    top_k: int | None = None
    sensitivity: float | None = None
    lesion: str | None = None
    tiling: Tiling | None = None
    bits: int | None = None
    progress: Progress = None

    @staticmethod
    def of_learner(learner: Learner) -> "Model":
        """The model that consists of a fitted learner alone."""
        model = Model()
        model.learner_ = learner
        model.terms_ = learner.task.column_names(learner.terms_)
        model.task_ = Classes.name if learner.task.exclusive else learner.task.name
        model.exemplars_ = []
        model.covariates_ = []
        return model

    def without_vote(self) -> Self:
        """A copy whose confidences are its learner's, for inputs that have no pixels."""
        model = copy.copy(self)
        model.vote_ = None
        return model

    def check_fitted(self) -> None:
        if not hasattr(self, "learner_"):
            raise NotFittedError("this Annotator is not fitted yet: call fit first")

    @property
    def kind(self) -> Task:
        """The task that `task_` names."""
        self.check_fitted()
        return task_named(self.task_, self.learner_.task.grades)

    @property
    def known_regions(self) -> KnownInstances | None:
        """The `known_instances_`, if those are regions."""
        known = self.known_instances_
        return known if known is not None and known.of_regions else None

    @property
    def reading_of_tables(self) -> Record:
        """The arguments with which `read_labels` reads a table as it read the training table."""
        grades = {} if self.kind.grades is None else {"grades": self.kind.grades}
        return {"task": self.task_, **(self.read_with_ or {}), **grades}

    @property
    def time_unit(self) -> str | None:
        """That of survival, if the header of the training times names one."""
        named = re.search("day|week|month|year", (self.read_with_ or {}).get("time_column", "").lower())
        return None if named is None else f"{named[0]}s"

    @property
    def weighted_parts(self) -> dict[str, torch.nn.Module]:
        """The parts that have weights, by their prefixes in a file."""
        parts = {
            "learner.": self.learner_,
            "extractor.": self.extractor_,
            "known.": self.known_instances_,
            "masks.": self.mask_model_,
            "vote.": self.vote_,
        }
        return {prefix: part for prefix, part in parts.items() if part is not None}

    @property
    def _decider(self) -> Learner | Vote:
        """The part that gives the confidences, and so has their thresholds and their held-out scores."""
        self.check_fitted()
        return self.learner_ if self.vote_ is None else self.vote_

    @property
    def rule(self) -> str:
        """How an input gets its terms: as the "top-k", or by one of the tasks' rules."""
        if self.top_k is not None:
            return "top-k"
        return Terms.rule if self.by_threshold_ or self.sensitivity is not None else self.kind.rule

    @property
    def thresholds_(self) -> np.ndarray:
        if self.sensitivity is not None:
            return self._thresholds_for(self.sensitivity)
        return np.resize(to_numpy(self._decider.thresholds_).astype(np.float32), len(self.terms_))

    @thresholds_.setter
    def thresholds_(self, values: ArrayLike) -> None:
        self.kind.require_terms("a threshold")
        count = len(self.terms_)
        given = np.asarray(values, dtype=np.float32)
        if given.shape not in ((), (count,)) or not ((given >= 0) & (given <= 1)).all():
            raise InputError(f"thresholds must be one number in 0..1, or {count} of them; got {values!r}")
        for part in (self.learner_, self._decider):
            part.thresholds_ = torch.tensor(np.resize(given, count), device=part.thresholds_.device)
        self.by_threshold_ = True
        self.sensitivity = None

    def _thresholds_for(self, sensitivity: float) -> np.ndarray:
        self.kind.require_terms("`sensitivity`")
        if self.top_k is not None:
            raise InputError("`sensitivity` and `top_k` each choose the terms; give only one of them")
        decider = self._decider
        if not hasattr(decider, "conformal_columns_"):
            raise InputError(f"`sensitivity` needs {_HELD_OUT}")
        scores = np.stack([to_numpy(decider.conformal_)[:, 0], to_numpy(decider.conformal_shares_)], 1)
        columns = to_numpy(decider.conformal_columns_)
        positives = {term: scores[columns == column] for column, term in enumerate(self.terms_)}
        return sensitive_thresholds(positives, sensitivity)

    def decide(self, confidences: ArrayLike) -> np.ndarray:
        """Which terms the confidences earn: the ``top_k``, the best class, or those over their thresholds.

        They are ``(B, T)`` booleans. An input with no call gets none.
        """
        given = np.array(confidences, dtype=np.float32)
        return self.decision()(torch.from_numpy(given).nan_to_num()).numpy() & ~np.isnan(given)

    def decision(self) -> Decision:
        """`decide` as a module on the CPU."""
        check_count("top_k", self.top_k, optional=True)
        task = Terms() if self.rule == Terms.rule else self.kind
        frequencies = self.learner_.frequencies_of_terms_.cpu()
        return Decision(task, torch.from_numpy(self.thresholds_), frequencies, self.top_k)

    def sets_from(self, confidences: ArrayLike, coverage: float) -> list[list[str] | None]:
        """`predict_sets`, for ``(images, terms)`` confidences that you already have."""
        self.kind.require_terms("a set")
        if not hasattr(self._decider, "conformal_"):
            raise InputError(f"sets need {_HELD_OUT}")
        scores = np.asarray(confidences, dtype=np.float32).reshape(-1, len(self.terms_))
        chosen = self.kind.sets(scores, conformal_cut(to_numpy(self._decider.conformal_), coverage))
        sets = zip(self.ranked(scores, chosen), is_called(scores))
        return [terms if called else None for terms, called in sets]

    def verdicts(self, confidences: np.ndarray, coverage: float | None = None) -> np.ndarray:
        """What the measures take as ``predicted``: the terms; or the grades, intervals or risk groups."""
        return self.learner_.decoder().verdicts(confidences, self.decide(confidences), coverage)

    def ranked(self, confidences: np.ndarray, chosen: np.ndarray) -> list[list[str]]:
        """Each input's chosen terms, most confident first."""
        orders = np.argsort(-confidences, axis=1, kind="stable")
        return [[self.terms_[t] for t in order[marks[order]]] for order, marks in zip(orders, chosen)]


# A `Model` as a record and tensors, and back.

# The attributes that are plain JSON. The record has them without their underscores.
_PLAIN = (
    *("terms_", "task_", "origin_", "by_threshold_", "read_with_", "label_columns_"),
    *("seed", "top_k", "sensitivity", "lesion"),
)


def write_model(path: PathLike, model: Model) -> None:
    model.check_fitted()
    tensors: dict[str, Tensor] = {}
    for prefix, module in model.weighted_parts.items():
        tensors |= module.state_dict(prefix=prefix)
    if model.patients_ is not None:
        tensors["patients"] = torch.from_numpy(model.patients_.digests)
    for i, exemplar in enumerate(model.exemplars_):
        if exemplar.picture:
            tensors[f"exemplar.{i}"] = torch.frombuffer(bytearray(exemplar.picture), dtype=torch.uint8)
    record = {
        **{name.removesuffix("_"): getattr(model, name) for name in _PLAIN},
        "learner": LEARNERS.describe(model.learner_),
        "extractor": model.extractor_ and describe(model.extractor_),
        "exemplars": [exemplar._replace(picture=None)._asdict() for exemplar in model.exemplars_],
        "masks": model.mask_model_ and asdict(model.mask_model_.settings),
        "vote": model.vote_ and asdict(model.vote_.settings),
        "covariates": [list(each) for each in model.covariates_],
        "patient_columns": model.patients_ and model.patients_.columns,
    }
    write_model_file(path, "annotator", record, tensors)
    warn_of_training_data(path, model.learner_)


def read_model(
    path: PathLike, segmenter: nn.Module | None, features: Features | None, learner: Learner | None
) -> Model | Learner:
    """A `Model`, or a learner that was saved on its own. The arguments stand in for a user's own stages."""
    record, tensors = read_model_file(path)
    try:
        if record["kind"] == "learner":
            return restore_learner(record["learner"], tensors, learner)
        return _model(record, tensors, segmenter, features, learner)
    except InputError as error:
        raise type(error)(f"{path}: {error}") from error
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"{path}: the contents do not fit the model that they describe: {one_line(error)}"
        ) from error


def _model(
    record: Record,
    tensors: dict[str, Tensor],
    segmenter: nn.Module | None,
    features: Features | None,
    learner: Learner | None,
) -> Model:
    model = Model()
    for name in _PLAIN:
        setattr(model, name, record[name.removesuffix("_")])
    model.learner_ = restore_learner(record["learner"], within(tensors, "learner."), learner)
    model.covariates_ = [Covariate(*saved) for saved in record["covariates"]]
    pictures = {int(i): tensor.numpy().tobytes() for i, tensor in within(tensors, "exemplar.").items()}
    model.exemplars_ = [
        Exemplar(**saved)._replace(picture=pictures.get(i)) for i, saved in enumerate(record["exemplars"])
    ]
    if record["extractor"]:
        model.extractor_ = restore(record["extractor"], within(tensors, "extractor."), segmenter, features)
    if known := within(tensors, "known."):
        model.known_instances_ = KnownInstances(known)
    if record["masks"]:
        settings = MaskSettings(**record["masks"])
        kind = MaskModel if settings.convolution_scale is None else ConvolutionalMasks
        model.mask_model_ = kind.restore(settings, within(tensors, "masks."))
    if record["vote"]:
        model.vote_ = Vote.restore(MaskSettings(**record["vote"]), within(tensors, "vote."))
    if "patients" in tensors:
        model.patients_ = KnownPatients(record["patient_columns"], tensors["patients"].numpy())
    return model
