"""What a fitted Annotator is made of, and its model file."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmil.annotator.covariates import Covariate
from torchmil.annotator.earlier_masks import ConvolutionalMasks, masks_of_format_2
from torchmil.annotator.exemplars import Exemplar
from torchmil.annotator.known_patients import KnownPatients
from torchmil.annotator.voting import Vote
from torchmil.decisions.known_instances import KnownInstances
from torchmil.errors import InputError, one_line
from torchmil.extraction import Extractor, files
from torchmil.io.atomic import PathLike
from torchmil.io.model_files import Record, read_model_file, write_model_file
from torchmil.learners import LEARNERS
from torchmil.learners.core.files import restore_learner, warn_of_training_data
from torchmil.localization.mask_model import MaskModel, MaskSettings
from torchmil.localization.region_model import RegionModel
from torchmil.runtime import is_out_of_memory
from torchmil.tasks import TASKS, Classes, Task

# Format 1 has only the first.
_SETTINGS = (
    *("seed", "task", "top_k", "by_threshold", "origin", "lesion", "sensitivity"),
    *("read_with", "label_columns"),
)


class Model(NamedTuple):
    """The fitted parts of an Annotator. One without an extractor takes bags, and no images."""

    learner: Any
    terms: list[str]
    extractor: Extractor | None = None
    exemplars: Sequence[Exemplar] = ()
    seed: int = 0
    task: str = "terms"
    top_k: int | None = None
    by_threshold: bool = False  # whether the user has assigned thresholds
    origin: dict[str, Any] | None = None  # how its training bags were made
    region_model: RegionModel | None = None
    patients: KnownPatients | None = None
    mask_model: MaskModel | None = None  # without one, masks follow the learner's scores
    known_instances: KnownInstances | None = None  # for bags whose instances are no regions
    lesion: str | None = None
    sensitivity: float | None = None
    covariates: Sequence[Covariate] = ()  # if they came as named columns
    read_with: dict[str, Any] | None = None  # as in `Labels`
    label_columns: Sequence[str] = ()  # the same
    vote: Vote | None = None  # the map's, if it adds to the learner

    @classmethod
    def of_learner(cls, learner: Any) -> "Model":
        """The model of a learner that was fitted on its own."""
        task = learner.task
        terms = learner.terms_ if task.classes is None or task.is_outcome else list(map(str, task.classes))
        return cls(learner, terms, task=Classes.name if task.exclusive else task.name)

    @property
    def kind(self) -> Task:
        """The task. That of an outcome is the learner's own, which knows the grades."""
        task = TASKS[self.task]()
        return self.learner.task if task.is_outcome else task

    @property
    def decider(self) -> Any:
        """The part that gives the confidences, and so has their thresholds and their held-out scores."""
        return self.learner if self.vote is None else self.vote

    @property
    def reading_of_tables(self) -> dict[str, Any]:
        """The arguments with which `read_labels` reads a table as it read the training table."""
        task = self.kind
        grades = {"grades": task.classes.tolist()} if task.is_outcome and task.classes is not None else {}
        return {"task": self.task, **(self.read_with or {}), **grades}

    @property
    def covariate_width(self) -> int:
        """How many numbers its covariates make."""
        return getattr(self.learner, "n_covariates", 0)

    @property
    def modules(self) -> dict[str, torch.nn.Module]:
        """The parts that have weights, beside the learner and the extractor, by their prefixes in a file."""
        parts = {
            "regions.": self.region_model,
            "masks.": self.mask_model,
            "known.": self.known_instances,
            "vote.": self.vote,
        }
        return {prefix: part for prefix, part in parts.items() if part is not None}


def write_model(path: PathLike, model: Model) -> None:
    if not isinstance(model.learner, torch.nn.Module):
        raise InputError(f"{type(model.learner).__name__} is not a torch module, so it cannot be saved")
    tensors = dict(model.learner.state_dict(prefix="learner."))
    if model.extractor is not None:
        tensors |= model.extractor.state_dict(prefix="extractor.")
    for prefix, module in model.modules.items():
        tensors |= module.state_dict(prefix=prefix)
    if model.patients is not None:
        tensors["patients"] = torch.from_numpy(model.patients.digests)
    for i, exemplar in enumerate(model.exemplars):
        if exemplar.picture:
            tensors[f"exemplar.{i}"] = torch.frombuffer(bytearray(exemplar.picture), dtype=torch.uint8)
    record = {
        "terms": model.terms,
        **{name: getattr(model, name) for name in _SETTINGS},
        "learner": LEARNERS.describe(model.learner),
        "extractor": model.extractor and files.describe(model.extractor),
        "exemplars": [exemplar._replace(picture=None)._asdict() for exemplar in model.exemplars],
        "masks": getattr(model.mask_model, "stored", model.mask_model and asdict(model.mask_model.settings)),
        "vote": model.vote and asdict(model.vote.settings),
        "covariates": [list(each) for each in model.covariates],
        "patient_columns": model.patients and model.patients.columns,
    }
    write_model_file(path, "annotator", record, tensors)
    warn_of_training_data(path, model.learner)


def read_model(path: PathLike, segmenter: Any, features: Any, learner: Any) -> Any:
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


def _within(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _mask_model(record: Record, state: dict[str, Tensor], regions: dict[str, Tensor]) -> MaskModel | None:
    settings = record.get("masks")
    if not settings:
        return masks_of_format_2(regions, len(record["terms"])) if "head" in regions else None
    if "width" in settings:
        return ConvolutionalMasks(settings, state)
    return MaskModel.restore(MaskSettings(**settings), state)


def _model(record: Record, tensors: dict[str, Tensor], segmenter: Any, features: Any, learner: Any) -> Model:
    pictures = {int(i): tensor.numpy().tobytes() for i, tensor in _within(tensors, "exemplar.").items()}
    patients = None
    if "patients" in tensors:
        patients = KnownPatients(record["patient_columns"], tensors["patients"].numpy())
    regions = _within(tensors, "regions.")
    if "limit" in regions:
        regions.setdefault("image_limit", regions["limit"].clone())  # formats 2 and 3 have one limit
    mask_model = _mask_model(record, _within(tensors, "masks."), regions)
    return Model(
        restore_learner(record["learner"], _within(tensors, "learner."), learner),
        record["terms"],
        record["extractor"]
        and files.restore(record["extractor"], _within(tensors, "extractor."), segmenter, features),
        [Exemplar(**saved)._replace(picture=pictures.get(i)) for i, saved in enumerate(record["exemplars"])],
        **{name: record[name] for name in _SETTINGS if name in record},
        region_model=RegionModel(regions) if regions else None,
        patients=patients,
        covariates=[Covariate(*saved) for saved in record.get("covariates", ())],
        mask_model=mask_model,
        vote=record.get("vote") and Vote.restore(MaskSettings(**record["vote"]), _within(tensors, "vote.")),
        known_instances=KnownInstances(state) if (state := _within(tensors, "known.")) else None,
    )
