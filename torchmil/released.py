"""What only the programs and model files of earlier releases need."""

import sys
from collections.abc import Iterator
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from torchmil.errors import reraise

# Each module's old path, and its new one.
MOVED = {
    "torchmil.decisions.tasks": "torchmil.tasks",
    "torchmil.exemplars": "torchmil.annotator.exemplars",
    "torchmil.functional.segments": "torchmil.bags.segments",
    "torchmil.inputs.bags": "torchmil.sources.opening",
    "torchmil.inputs.cohorts": "torchmil.sources",
    "torchmil.inputs.exemplars": "torchmil.annotator.exemplars",
    "torchmil.inputs.images": "torchmil.sources.images",
    "torchmil.inputs.shards": "torchmil.sources.shards",
    "torchmil.io.limits": "torchmil.limits",
    "torchmil.io.slides.slide": "torchmil.slides.slide",
    "torchmil.learners.calibration": "torchmil.decisions.calibration",
    "torchmil.localization.masks": "torchmil.localization.rule_masks",
    "torchmil.localization.voting": "torchmil.localization.rule_masks",
    "torchmil.persistence": "torchmil.annotator.model",
    "torchmil.slides.maps": "torchmil.localization.slide_maps",
}
# The classes in those modules that have new names.
RENAMED = {"Grid": "CellGrid", "MergedBags": "Patients"}


class _Redirect:
    """Imports an old path as a module that looks up its names in the new one."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        moved = import_module(MOVED[module.__name__])
        vars(module)["__getattr__"] = lambda name: getattr(moved, str(RENAMED.get(name, name)))


def install() -> None:
    """Add the old paths to Python's import system."""
    sys.meta_path.append(_Redirect())


def task_of_format_1(classes: Any) -> str:
    """A learner of format 1 does not name its task, but its ``classes_`` tell."""
    if classes.ndim == 2:
        return "terms"
    return "binary" if len(classes) == 2 else "one-versus-rest"


def move_attention_modules(modules: dict[str, Any], network: Any) -> None:
    """The first release's `AttentionMIL` held its network's two parts itself."""
    network.encoder = modules.pop("encoder_")
    network.pool = modules.pop("pool_")


def rename_attention_weights(state: dict[str, Any], prefix: str) -> None:
    """The same as `move_attention_modules`, for the keys of a model file."""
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
