"""Record what a release promises: its public names, signatures and flags, and its masks.

    python scripts/pin_release.py tests/fixtures/release-N

Run it once for each release, with that release's torchmil on the path. Earlier records are never rewritten.
"""

import inspect
import json
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import pin_masks
import typer

from torchmil.cli.app import app

_MODULES = ("", ".functional", ".nn", ".io", ".evaluation", ".report", ".demo", ".inputs")


def _parameters(function: Any) -> list[list[Any]] | None:
    """Each parameter's name, kind, and whether it has a default. None for what cannot be called."""
    if not callable(function) or (isinstance(function, type) and issubclass(function, Exception)):
        return None
    parameters = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, p.default is not p.empty] for p in parameters if p.name[0] != "_"]


def public_names() -> dict[str, Any]:
    """Every public name, with the methods and properties that torchmil defines on its classes."""
    names = {}
    for suffix in _MODULES:
        module = import_module(f"torchmil{suffix}")
        for name in module.__all__:
            value = getattr(module, name)
            names[f"torchmil{suffix}.{name}"] = _parameters(value)
            ours = [cls for cls in getattr(value, "__mro__", ()) if cls.__module__.startswith("torchmil")]
            for member in {m for cls in ours for m in vars(cls) if m[0] != "_" and not m.startswith("set_")}:
                names[f"torchmil{suffix}.{name}.{member}"] = _parameters(getattr(value, member))
    return dict(sorted(names.items()))


def flags() -> dict[str, list[str]]:
    """Each command's options, and its arguments by position."""
    root: Any = typer.main.get_command(app)
    return {
        name: [flag if flag.startswith("-") else "ARGUMENT" for p in command.params for flag in p.opts]
        for name, command in {"": root, **root.commands}.items()
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(exist_ok=True)
    for file, record in (("names.json", public_names()), ("flags.json", flags())):
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in record.items())
        (folder / file).write_text("{\n" + ",\n".join(lines) + "\n}\n")
    pin_masks.record(folder)
