"""What only the programs and model files of earlier releases need."""

from collections.abc import Iterator
from typing import Any

from torchmil.errors import reraise


def task_of_format_1(classes: Any) -> str:
    """A learner of format 1 does not name its task, but its ``classes_`` tell."""
    if classes.ndim == 2:
        return "terms"
    return "binary" if len(classes) == 2 else "one-versus-rest"


def rename_attention_weights(state: dict[str, Any], prefix: str) -> None:
    """In format 1, `AttentionMIL` held its network's two parts itself."""
    for key in [key for key in state if key.startswith((f"{prefix}encoder_.", f"{prefix}pool_."))]:
        state[f"{prefix}network_.{key.removeprefix(prefix).replace('_.', '.', 1)}"] = state.pop(key)


class InputsMethods:
    """The methods that a `Source` had as ``torchmil.inputs.Inputs``, when it did not know its extractor."""

    def stored_extractor(self: Any) -> Any:
        return self.extractor

    def batches(self: Any, extractor: Any, positions: Any, on_error: Any) -> Iterator[Any]:
        return _through(self, extractor).read(positions, on_error or reraise)

    def blocks(self: Any, extractor: Any, blocks: Any, on_error: Any) -> Iterator[Any]:
        return _through(self, extractor).read_blocks(blocks, on_error or reraise)

    def load(self: Any, extractor: Any, positions: Any, on_error: Any, progress: Any) -> Any:
        found = _through(self, extractor, progress).gather(positions, on_error or reraise)
        return found._replace(bags=found.bags.read_bags(slice(None)))


def _through(source: Any, extractor: Any, progress: Any = False) -> Any:
    return source.tiled(extractor and extractor.tiling).through(extractor, progress)
