"""Open a model file."""

from typing import Any

from sklearn.base import clone
from torch import Tensor

from torchmil.annotator import Annotator
from torchmil.errors import InputError, one_line
from torchmil.exemplars import Exemplar
from torchmil.extraction import Extractor
from torchmil.io.atomic import PathLike
from torchmil.io.model_files import Record, read_file
from torchmil.learners.base import Learner
from torchmil.registry import build
from torchmil.runtime import Device, is_out_of_memory, resolve_device


def load(
    path: PathLike,
    device: Device = "auto",
    *,
    segmenter: Any = None,
    features: Any = None,
    learner: Any = None,
) -> Any:
    """The `Annotator` or the learner that ``save`` wrote. Nothing is unpickled or downloaded.

    A file cannot hold code, so pass again any ``segmenter``, ``features`` or ``learner`` of your own
    that the model was made with. Copies of them get the saved weights.
    """
    resolved = resolve_device(device)
    record, tensors = read_file(path, "annotator", "learner")
    try:
        if record["kind"] == "learner":
            return _learner(record, tensors, learner).to(resolved)
        return _annotator(record, tensors, segmenter, features, learner).to(resolved)
    except InputError as error:
        raise type(error)(f"{path}: {error}") from error
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"{path}: the contents do not fit the model that they describe: {one_line(error)}"
        ) from error


def _learner(record: Record, state: dict[str, Tensor], given: Any) -> Any:
    saved = record["learner"]
    parts = [saved, *(saved.get("settings", {}).get("members") or ())]
    own = given is not None and any("own" in part for part in parts)
    learner = clone(given, safe=False) if own else build(saved)
    learner.load_state_dict(state)
    return learner.eval()


def _within(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _annotator(
    record: Record, tensors: dict[str, Tensor], segmenter: Any, features: Any, learner: Any
) -> Annotator:
    fitted = _learner(record, _within(tensors, "learner."), learner)
    annotator = Annotator(
        learner=clone(fitted) if isinstance(fitted, Learner) else learner, seed=record["seed"]
    )
    annotator.learner_, annotator.terms_, annotator._extractor = fitted, record["terms"], None
    if record["extractor"] is not None:
        extractor = Extractor.restore(
            record["extractor"], _within(tensors, "extractor."), segmenter, features
        )
        annotator._extractor = extractor
        annotator.set_params(segmenter=extractor.segmenter, features=extractor.features, size=extractor.size)
    pictures = {int(i): tensor.numpy().tobytes() for i, tensor in _within(tensors, "exemplar.").items()}
    annotator._exemplars = [
        Exemplar(**saved)._replace(picture=pictures.get(i)) for i, saved in enumerate(record["exemplars"])
    ]
    return annotator
