"""Options that name a file to write."""

import os
from pathlib import Path
from typing import Any

from typer import BadParameter, Option


def file_option(help: str) -> Any:
    """As `Option`, but ``results/`` is refused, since `Path` would drop the slash and name a file."""
    return Option(help=help, parser=_file, metavar="FILE")


def _file(text: str | Path) -> Path:
    if os.path.basename(text) in ("", ".", ".."):
        raise BadParameter(f"'{text}' names a folder; add the name of a file")
    return Path(text)
