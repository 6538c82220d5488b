"""The program: its commands, and how errors end it.

Each command imports its work inside its function, so ``--help`` never waits for torch.
"""

import atexit
import gc
import inspect
import io
import signal
import sys
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import fields, is_dataclass
from functools import cache, wraps
from importlib import import_module
from typing import Annotated, Any, NoReturn

import typer
from typer import Option

from torchmil.cli import annotate, demo, evaluate, extract, fit
from torchmil.cli.printing import NOTES, say
from torchmil.core.errors import InputError, one_line
from torchmil.core.types import Record
from torchmil.version import __version__

# Start and end the process without Python's search for garbage, which finds none then.


@cache
def import_libraries() -> None:
    """Import torch and what every command needs with it.

    They make about a million objects that live until the end. Searching those again and again, and once
    more at exit, would take a quarter of a short command's time.
    """
    gc.disable()
    try:
        import_module("torchmil.annotator.estimator")
    finally:
        gc.freeze()
        gc.enable()
    atexit.register(gc.freeze)


# Let a command take a group of options as one argument.


def with_groups(command: Callable[..., None], without: Collection[str] = ()) -> Callable[..., None]:
    """The command as Typer must see it: each dataclass among its arguments is spread into its fields.

    Args:
        without: the fields that mean nothing to this command. They are not offered, and keep their defaults.
    """
    parameters = list(inspect.signature(command).parameters.values())
    groups: Record = {each.name: each.annotation for each in parameters if is_dataclass(each.annotation)}
    for group in groups.values():  # the help lists the command's own options first
        parameters += inspect.signature(group).parameters.values()
    hidden = {*groups, *without}
    offered = [each.replace(kind=each.KEYWORD_ONLY) for each in parameters if each.name not in hidden]

    @wraps(command)
    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{f.name: values.pop(f.name) for f in fields(group) if f.name in values})
        import_libraries()
        command(**values)

    vars(run)["__signature__"] = inspect.Signature(offered)
    run.__annotations__ = {each.name: each.annotation for each in offered}
    return run


# The program.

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
    (fit.fit_masks, (*_ANSWERS[1:], "covariate")),
    (annotate.annotate, _ANSWERS),
    (evaluate.evaluate, ()),
    (extract.preview, (*_TABLES, "skip_missing", "slide_folder", "batch_size", "stain", "bits")),
    (extract.extract, (*_TABLES, "skip_missing", "slide_folder")),
    (evaluate.compare, ("slide_folder",)),
    (evaluate.suggest, ("slide_folder",)),
    (annotate.export, ()),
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
        from torchmil.core.memory import is_out_of_memory

        if not is_out_of_memory(error):
            raise
        _fail(f"out of memory, even in the smallest batches: {one_line(error)}", 1)
    finally:
        signal.signal(signal.SIGTERM, before)
    if status:
        sys.exit(status)
