"""Write a model as a ``.pt2`` or an ONNX file."""

import json
import logging
import shutil
import tempfile
import warnings
from pathlib import Path

import torch
from torch import Tensor, fx, nn

from torchmil.annotator.estimator import Annotator
from torchmil.annotator.model import Model
from torchmil.annotator.module import ImageModule, TileModule
from torchmil.core.errors import InputError, check_count, import_extra
from torchmil.core.types import Record
from torchmil.io.files import PathLike, atomic_path, check_writable
from torchmil.learners.common.base import Learner
from torchmil.learners.common.state import warn_of_training_data
from torchmil.learners.common.tracing import example_inputs, export_program, traced
from torchmil.tasks import Terms
from torchmil.version import __version__

_LARGEST_ONNX = 1500 * 2**20  # bytes of weights. The format ends at 2 GB


def export(
    model: Annotator | Learner, path: PathLike, *, tiles: bool = False, images: tuple[int, int] | None = None
) -> Record:
    """Write a fitted model as ``.pt2`` or ``.onnx``. By default, the file takes one bag of any size.

    It runs on any device. The weights of an ONNX file that would pass 2 GB go beside it, into ``NAME.data``.

    Args:
        model: an `Annotator` or a learner.
        path: the file. Its suffix chooses the format.
        tiles: for a model of slides with a backbone, take ``(N, 3, H, W)`` uint8 tiles in place of features.
        images: a height and a width, to write `Annotator.to_module` for any number of such images.
            That needs ``.pt2``, and ``import torchmil.annotator.operators`` where it is loaded.

    Returns:
        What the file says of itself, such as its "inputs", "terms" and "thresholds". A ``.pt2`` holds that
        as the extra file "torchmil.json", and an ``.onnx`` as JSON in the metadata property "torchmil".

    Example::

        export(annotator, "model.pt2")
        confidences, instance_scores = torch.export.load("model.pt2").module()(features)
    """
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix not in _WRITERS:
        raise InputError(f"{path}: must end in .pt2 or .onnx")
    if images is not None and (tiles or suffix != ".pt2"):
        raise InputError(f"{path}: `images` needs the cut, so it goes with a .pt2 file, and not with `tiles`")
    check_writable(path)
    parts = model if isinstance(model, Annotator) else Model.of_learner(model)
    parts.check_fitted()
    if parts.vote_ is not None and images is None:
        warnings.warn(f"{path}: holds the learner without the map's vote, which needs `images`", stacklevel=2)
        parts = parts.without_vote()
    module, examples = _of_bags(parts, tiles) if images is None else _of_images(parts, *images)
    inputs = [each.cpu() for each in examples.values()]
    module = module.cpu()
    graph = module if isinstance(module, fx.GraphModule) else traced(module, module, inputs)
    if tiles:
        _require_uint8(graph)
    record = _describe(parts, examples)
    _WRITERS[suffix](export_program(graph, inputs), record, path)
    warn_of_training_data(path, parts.learner_)
    return record


def _of_bags(model: Model, tiles: bool) -> tuple[nn.Module, dict[str, Tensor]]:
    """A module, and examples of its inputs."""
    learner = model.learner_
    given = {"areas": model.known_regions is not None, "coords": learner.uses_coords()}
    examples = example_inputs(learner, **given)
    if not tiles:
        return learner.to_module(**given), examples
    module = TileModule(model)
    side = model.extractor_.size  # type: ignore[union-attr]
    features = examples.pop("features")
    return module, {"tiles": features.new_zeros((len(features), 3, side, side), dtype=torch.uint8)} | examples


def _of_images(model: Model, height: int, width: int) -> tuple[nn.Module, dict[str, Tensor]]:
    check_count("the images' height", height)
    check_count("the images' width", width)
    if model.extractor_ is None or model.extractor_.tiling is not None:
        raise InputError("`images` needs a model that was fitted on images; leave it out")
    module = ImageModule(model).eval()
    if module.extractor.segmenter is None:
        raise InputError("a file cannot hold your own segmenter; leave out `images`")
    return module, {"images": torch.zeros(2, 3, height, width, device="cpu", dtype=torch.float32)}


def _require_uint8(module: fx.GraphModule) -> None:
    """Make the graph refuse a first input of floats, which it would divide by 255 all the same."""
    inputs = module.graph.find_nodes(op="placeholder")
    with module.graph.inserting_after(inputs[-1]):
        check = torch.ops.aten._assert_tensor_metadata.default  # noqa: SLF001  # torch.export writes it too
        module.graph.call_function(check, (inputs[0],), {"dtype": torch.uint8})
    module.recompile()


def _describe(model: Model, examples: dict[str, Tensor]) -> Record:
    by_threshold = model.by_threshold_ or model.sensitivity or model.kind.rule == Terms.rule
    tiling = getattr(model.extractor_, "tiling", None)
    return {
        "version": __version__,
        "task": model.task_,
        "inputs": {name: ["N", *x.shape[1:]] if x.ndim > 1 else [*x.shape] for name, x in examples.items()},
        "outputs": ["confidences", "maps" if "images" in examples else "instance_scores"],
        "terms": model.kind.grades or model.terms_,
        "thresholds": model.thresholds_.tolist() if by_threshold else None,
        "covariates": [each._asdict() for each in model.covariates_],
        "tiling": tiling and tiling.settings(),
    }


def _write_pt2(program: torch.export.ExportedProgram, record: Record, path: Path) -> None:
    with atomic_path(path) as partial, partial.open("wb") as file:
        torch.export.save(program, file, extra_files={"torchmil.json": json.dumps(record)})


def _write_onnx(program: torch.export.ExportedProgram, record: Record, path: Path) -> None:
    import_extra("onnxscript", "onnx", "writing .onnx")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    names = {"input_names": list(record["inputs"]), "output_names": record["outputs"]}
    with warnings.catch_warnings(action="ignore"):
        converted = torch.onnx.export(program, dynamo=True, verbose=False, **names)
    assert converted is not None
    converted.model.metadata_props["torchmil"] = json.dumps(record)
    is_large = sum(each.nbytes for each in program.state_dict.values()) > _LARGEST_ONNX
    # The file names its weights' file, so both are written under their final names, and then moved.
    with (
        atomic_path(path) as partial,
        tempfile.TemporaryDirectory(dir=partial.parent if is_large else None) as folder,
    ):
        converted.save(Path(folder, path.name), external_data=is_large)
        if is_large:
            Path(folder, f"{path.name}.data").replace(path.with_name(f"{path.name}.data"))
        shutil.copyfile(Path(folder, path.name), partial)


_WRITERS = {".pt2": _write_pt2, ".onnx": _write_onnx}
