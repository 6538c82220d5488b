"""A `Model` as a record and tensors, and back."""

from dataclasses import asdict

import torch
from torch import Tensor, nn

from torchmil.annotator.covariates import Covariate
from torchmil.annotator.earlier_masks import ConvolutionalMasks
from torchmil.annotator.exemplars import Exemplar
from torchmil.annotator.known_instances import KnownInstances
from torchmil.annotator.known_patients import KnownPatients
from torchmil.annotator.model import Model
from torchmil.annotator.voting import Vote
from torchmil.errors import InputError, one_line
from torchmil.extraction.files import describe, restore
from torchmil.io.atomic import PathLike
from torchmil.io.migrations import Record
from torchmil.io.model_files import read_model_file, within, write_model_file
from torchmil.learners import LEARNERS
from torchmil.learners.core.base import Learner
from torchmil.learners.core.files import restore_learner, warn_of_training_data
from torchmil.localization.mask_model import MaskModel, MaskSettings
from torchmil.runtime import is_out_of_memory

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
    path: PathLike, segmenter: nn.Module | None, features: object, learner: Learner | None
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
    features: object,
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
