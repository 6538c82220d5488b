"""Keep the old paths of modules importable, where released pickles name them."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "torchmil.exemplars": "torchmil.inputs.exemplars",
    "torchmil.learners.calibration": "torchmil.decisions.calibration",
}


class _Redirect:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])


def install() -> None:
    """Add the old paths to Python's import system."""
    sys.meta_path.append(_Redirect())
