"""Check where a command will write, and report the inputs that it could not read."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import typer

from torchmil.cli.printing import say
from torchmil.errors import InputError
from torchmil.io.atomic import atomic_path, check_writable


class Failures:
    """Reports each unreadable input as it comes, and sets the exit status once the others are saved."""

    def __init__(self, quiet: bool = False) -> None:
        self.count = 0
        self.quiet = quiet

    def __call__(self, position: int, error: InputError) -> None:
        self.count += 1
        if not self.quiet:
            say(f"error: {error}")

    def finish(self) -> None:
        if self.count and not self.quiet:
            say(f"Left out {self.count} that could not be read; see above")
            raise typer.Exit(2)


def check_outputs(outputs: Sequence[Path | None], *used: Path | None) -> None:
    """Each output must be writable, and none of the other outputs or of the ``used`` files."""
    taken = {path.resolve() for path in used if path is not None}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise InputError(
                f"{path}: is also another input or output of this command, and would be replaced"
            )
        taken.add(path.resolve())
        check_writable(path)


def warn_if_among_images(folder: Path, images: Sequence[Path]) -> None:
    if any(path.resolve() in folder.resolve().parents for path in images):
        say(f"warning: {folder} lies among the images, so later runs will read its pictures too")


def check_suffix(out: Path | None, *suffixes: str) -> None:
    """A name without a suffix passes, as that of a pipe must."""
    if out is not None and out.suffix.lower() not in (*suffixes, ""):
        raise InputError(f"{out}: --out must end in {' or '.join(suffixes)}")


def check_curves(path: Path | None, task: str) -> None:
    """Refuse a ``--kaplan-meier`` that could not be drawn."""
    if path is not None and task != "survival":
        raise InputError("--kaplan-meier is for survival; leave it out")
    if path is not None and path.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise InputError(f"{path}: --kaplan-meier must end in .png, .pdf or .svg")


def write_curves(path: Path | None, scores: dict[str, Any]) -> None:
    from torchmil.report import kaplan_meier

    if path is not None:
        with atomic_path(path) as partial:
            kaplan_meier(scores).savefig(partial, format=path.suffix[1:].lower(), dpi=200)
