"""The report of a command."""

from pathlib import Path

from torchmil.annotator import Annotator
from torchmil.cli.options import InputOptions
from torchmil.cli.outputs import check_apart
from torchmil.cli.printing import NOTES
from torchmil.report import Report
from torchmil.report.page.destinations import check_destination, is_folder, page_of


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
    return Report(annotator, about=about, notes=NOTES, coverage=coverage)
