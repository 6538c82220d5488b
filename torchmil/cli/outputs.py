"""Check where a command will write, and report the inputs that it could not read."""

from collections.abc import Sequence
from pathlib import Path

import typer

from torchmil.annotator.estimator import Annotator
from torchmil.cli.options import InputOptions
from torchmil.cli.printing import NOTES, say
from torchmil.core.errors import InputError
from torchmil.core.types import Record
from torchmil.io.bags.shards import EXTRACTOR_FILE, SHARD_NAME, is_shard_folder
from torchmil.io.files import atomic_path, check_writable
from torchmil.io.folders import FEATURE_SUFFIXES, IMAGE_SUFFIXES
from torchmil.io.outlines.folders import SHAPE_SUFFIXES, VALUES_FILE
from torchmil.report import Report
from torchmil.report.pictures import check_destination, is_folder, page_of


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
            say(f"Left out {self.count}; each is named above, with the cause")
            raise typer.Exit(2)


def check_outputs(outputs: Sequence[Path | None], *used: Path | None, model: Path | None = None) -> None:
    """Each output must be writable, and replace no other output, no model, and nothing that is ``used``.

    Those may be folders. ``model`` is the one output that is a model.
    """
    options = list(filter(None, used))
    taken = set()
    for path in filter(None, [*outputs, model]):
        if path.resolve() in taken or any(_is_read(path, each) for each in options):
            raise InputError(
                f"{path}: is also another input or output of this command, and would be replaced"
            )
        if path != model and path.suffix.lower() == ".safetensors" and path.is_file():
            raise InputError(f"{path}: is a model, and would be replaced; name another file")
        taken.add(path.resolve())
        check_writable(path)


def _is_read(path: Path, used: Path) -> bool:
    """Whether a file is an input, or one of the files that are read from a folder."""
    if not path.is_file() or not used.exists():
        return False
    if not used.is_dir():
        return path.samefile(used)
    is_readable = path.suffix.lower() in IMAGE_SUFFIXES | FEATURE_SUFFIXES | SHAPE_SUFFIXES
    is_named = path.name in (VALUES_FILE, EXTRACTOR_FILE) or SHARD_NAME.fullmatch(path.name)
    return bool(is_readable or is_named) and path.resolve().is_relative_to(used.resolve())


def check_apart(folder: Path, images: Sequence[Path]) -> None:
    """Refuse a folder for pictures that later runs would read as inputs."""
    check_writable(folder, folder=True)
    searched = (path for path in images if not is_shard_folder(path))
    if any(folder.resolve().is_relative_to(path.resolve()) for path in searched):
        raise InputError(
            f"{folder}: lies among the inputs, where its pictures would pass for some; choose another"
        )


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


def write_curves(path: Path | None, scores: Record) -> None:
    from torchmil.report import kaplan_meier

    if path is not None:
        with atomic_path(path) as partial:
            kaplan_meier(scores).savefig(partial, format=path.suffix[1:].lower(), dpi=200)


# The report of a command.


def report_page(path: str | None, options: InputOptions) -> Path | None:
    """The HTML file that ``--report`` will write, once it is sure that it can be written."""
    if path is None:
        return None
    check_destination(path)
    if is_folder(path):
        check_apart(Path(path), options.images)
    return page_of(path)


def new_report(annotator: Annotator, model: Path, options: InputOptions, coverage: float | None) -> Report:
    """One that names the command's files, and will carry its warnings."""
    first, *others = options.images
    data = first.resolve().name + f" and {len(others)} more" * bool(others)
    about = {"Model": model.name, "Data": data}
    if options.labels is not None:
        about["Labels"] = options.labels.resolve().name
    return Report(annotator, f"{model.stem} on {data}", about=about, notes=NOTES, coverage=coverage)
