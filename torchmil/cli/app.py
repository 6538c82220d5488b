"""The program: its commands, and how errors end it.

Each command imports its work inside its function, so ``--help`` never waits for torch.
"""

import io
import signal
import sys
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Annotated, NoReturn

import typer
from typer import Option

from torchmil.cli import annotate, compare, demo, evaluate, export, extract, fit, fit_masks, preview, suggest
from torchmil.cli.groups import with_groups
from torchmil.cli.printing import NOTES, say
from torchmil.errors import InputError, one_line
from torchmil.version import __version__

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)

_ANSWERS = ("label_column", "time_column", "event_column", "censored_column", "grades")
_TABLES = (
    *_ANSWERS,
    "labels",
    "covariate",
    "join_on",
    "image_column",
    "encoding",
    "sheet",
    "slides",
    "bag_by",
)

# Each command, and the input options that mean nothing to it.
for command, without in (
    (demo.demo, ()),
    (fit.fit, ()),
    (fit_masks.fit_masks, (*_ANSWERS[1:], "covariate")),
    (annotate.annotate, _ANSWERS),
    (evaluate.evaluate, ()),
    (preview.preview, (*_TABLES, "skip_missing", "slide_folder", "batch_size", "stain", "bits")),
    (extract.extract, (*_TABLES, "skip_missing", "slide_folder")),
    (compare.compare, ("slide_folder",)),
    (suggest.suggest, ("slide_folder",)),
    (export.export, ()),
):
    app.command()(with_groups(command, without))


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context, version: Annotated[bool, Option("--version", help="Print the version.")] = False
) -> None:
    """Learn to annotate images from image-level terms, and see which region earned each term."""
    if version or context.invoked_subcommand is None:
        print(f"torchmil {__version__}" if version else context.get_help())
        raise typer.Exit


def _fail(message: str, status: int = 2) -> NoReturn:
    say(f"error: {message}")
    sys.exit(status)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. A user's mistake is one line on stderr, and exit status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # any term prints in any locale, and piped CSV is UTF-8
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    NOTES.clear()
    # A polite kill unwinds like Ctrl-C, so that partial files are removed.
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        with warnings.catch_warnings():
            say_once = cache(say)
            warnings.showwarning = lambda message, *args, **kwargs: say_once(f"warning: {message}")
            status = app(args=arguments, prog_name="torchmil", standalone_mode=False)
            sys.stdout.flush()
    except InputError as error:
        _fail(str(error))
    except (KeyboardInterrupt, typer.Abort):
        status = 130
    except BrokenPipeError:
        status = 141
    except OSError as error:
        _fail(f"{error.filename or 'output'}: {error.strerror or error}")
    except Exception as error:
        if hasattr(error, "format_message"):  # a usage error; its class has moved between Typer's releases
            _fail(f"{error.format_message()} (see --help)")
        from torchmil.runtime import is_out_of_memory

        if not is_out_of_memory(error):
            raise
        _fail(f"out of memory, even in the smallest batches: {one_line(error)}", 1)
    finally:
        signal.signal(signal.SIGTERM, before)
    if status:
        sys.exit(status)
