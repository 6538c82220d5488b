"""Write a model as a file that runs without torchmil."""

import io
import json
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from torchmil.annotator.estimator import Annotator
from torchmil.annotator.model import Model
from torchmil.core.errors import InputError, import_extra
from torchmil.core.types import Record
from torchmil.extraction.features.backbones import Backbone
from torchmil.io.files import PathLike, check_writable, write_bytes
from torchmil.learners.common.base import Learner
from torchmil.learners.common.state import warn_of_training_data
from torchmil.learners.common.tracing import answer_one, example_inputs, export_program, traced
from torchmil.tasks import Terms
from torchmil.version import __version__

_OUTPUTS = ["confidences", "instance_scores"]


def export(model: Annotator | Learner, path: PathLike, *, tiles: bool = False) -> Record:
    """Write a fitted model's `to_module` as ``.pt2`` or ``.onnx``. It takes one bag of any size.

    Args:
        model: an `Annotator` or a learner.
        path: the file. Its suffix chooses the format.
        tiles: for a model of slides with a backbone, take ``(N, 3, H, W)`` uint8 tiles in place of features.

    Returns:
        What the file says of itself, such as its "inputs", "terms" and "thresholds". A ``.pt2`` holds that
        as the extra file "torchmil.json", and an ``.onnx`` as JSON in the metadata property "torchmil".

    Example::

        export(annotator, "model.pt2")
        confidences, instance_scores = torch.export.load("model.pt2").module()(features)
    """
    path = Path(path)
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"{path}: must end in .pt2 or .onnx")
    check_writable(path)
    parts = model if isinstance(model, Annotator) else Model.of_learner(model)
    if parts.vote_ is not None:
        warnings.warn(f"{path}: holds the learner without the map's vote, which needs pixels", stacklevel=2)
        parts = parts.without_vote()
    parts.check_fitted()
    learner = parts.learner_
    examples = example_inputs(learner, areas=parts.known_regions is not None, coords=learner.uses_coords())
    names = list(examples)
    backbones = nn.ModuleList(_backbones(parts) if tiles else [])
    if tiles:
        side = parts.extractor_.size  # type: ignore[union-attr]
        features = examples.pop("features")
        examples = {"tiles": features.new_zeros((len(features), 3, side, side), dtype=torch.uint8)} | examples

    def answer(first: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
        if tiles:
            first = torch.cat([each.embed(first, half=False) for each in backbones], 1)  # type: ignore[operator]
        return answer_one(learner, names, [first, *others])

    inputs = list(examples.values())
    program = export_program(traced(answer, nn.ModuleList([learner, backbones]), inputs), inputs)
    record = _describe(parts, examples)
    write_bytes(path, _WRITERS[path.suffix.lower()](program, record))
    warn_of_training_data(path, learner)
    return record


def _backbones(model: Model) -> list[Backbone]:
    extractor = model.extractor_
    if extractor is None or extractor.tiling is None:
        raise InputError("`tiles` needs a model that was fitted on slides with `Tiling.mpp`; leave it out")
    sources = getattr(extractor.features, "sources", [None])
    if not all(isinstance(source, Backbone) for source in sources):
        raise InputError("`tiles` needs a model whose `features` are backbones alone; leave it out")
    if extractor.tiling.stain:
        raise InputError("`tiles` cannot normalise the stain, which needs the whole slide; leave it out")
    return list(sources)


def _describe(model: Model, examples: dict[str, Tensor]) -> Record:
    by_threshold = model.by_threshold_ or model.sensitivity or model.kind.rule == Terms.rule
    tiling = getattr(model.extractor_, "tiling", None)
    return {
        "version": __version__,
        "task": model.task_,
        "inputs": {name: ["N", *x.shape[1:]] if x.ndim > 1 else [*x.shape] for name, x in examples.items()},
        "outputs": _OUTPUTS,
        "terms": model.kind.grades or model.terms_,
        "thresholds": model.thresholds_.tolist() if by_threshold else None,
        "covariates": [each._asdict() for each in model.covariates_],
        "tiling": tiling and tiling.settings(),
    }


def _as_pt2(program: torch.export.ExportedProgram, record: Record) -> bytes:
    content = io.BytesIO()
    torch.export.save(program, content, extra_files={"torchmil.json": json.dumps(record)})
    return content.getvalue()


def _as_onnx(program: torch.export.ExportedProgram, record: Record) -> bytes:
    import_extra("onnxscript", "onnx", "writing .onnx")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        converted = torch.onnx.export(
            program, input_names=list(record["inputs"]), output_names=_OUTPUTS, dynamo=True, verbose=False
        )
    assert converted is not None
    converted.model.metadata_props["torchmil"] = json.dumps(record)
    return converted.model_proto.SerializeToString()


_WRITERS = {".pt2": _as_pt2, ".onnx": _as_onnx}
