"""Our error type, the limits on input, and the checks that raise it in the same words everywhere."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from numbers import Integral, Real
from typing import Any

# Our error type, and the checks that raise it in the same words everywhere.


class InputError(ValueError):
    """A file, an argument or some data cannot be used. The message names it and gives the cause.

    It is a `ValueError`, so code that catches those catches this too.

    >>> import torchmil
    >>> try:
    ...     torchmil.JSEG(regions=0)
    ... except torchmil.InputError as error:
    ...     print(error)
    regions must be a whole number of at least 1, got 0
    """


class MissingExtraError(InputError, ImportError):
    """An optional dependency is needed and is not installed."""


OnError = Callable[[int, InputError], None]
"""A callback that receives a failed input's position and error. If it returns, that input is skipped."""


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f'{purpose} needs {module}: run pip install {module}, or pip install ".[{extra}]" '
            "in a clone of torchmil"
        ) from error


def check_count(name: str, value: object, minimum: int = 1, *, optional: bool = False) -> None:
    """Require a whole number of at least ``minimum``."""
    if optional and value is None:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, got {value!r}")


def check_positive(name: str, value: object, *, optional: bool = False) -> None:
    """Require a finite number above zero."""
    if optional and value is None:
        return
    if not isinstance(value, Real) or not 0 < float(value) < float("inf"):
        raise InputError(f"{name} must be a positive number, got {value!r}")


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    """Require one of a few names."""
    choices = list(choices)
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def listing(items: Iterable[object], limit: int = 8) -> str:
    """A list for a one-line message.

    >>> listing("abcd", limit=2)
    "'a', 'b' and 2 more"
    """
    names = [repr(str(item)) for item in items]
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def reraise(position: int, error: InputError) -> None:
    """The `OnError` that stops at the first failure."""
    raise error


@contextmanager
def reporting(position: int, on_error: OnError) -> Iterator[None]:
    """Hand one input's error to ``on_error``. A missing extra is no fault of that input, and is raised."""
    try:
        yield
    except MissingExtraError:
        raise
    except InputError as error:
        on_error(position, error)


def one_line(error: BaseException) -> str:
    """Another library's error as a short cause."""
    return " ".join(str(error).split())[:300] or type(error).__name__


# Limits on input, set above real use. Each is checked before the memory would be spent.

MAX_PIXELS = 250_000_000
MAX_TABLE_BYTES = 256 * 2**20  # a label table; for xlsx, also once unpacked
MAX_TABLE_CELLS = 200_000_000  # images x terms
MAX_TABLE_COLUMNS = 100_000
MAX_BAG_TEXT_BYTES = 2 * 2**30  # an ARFF or CSV file of bags
MAX_BAG_VALUES = 2**31  # instances x features in one file
MAX_HEADER_BYTES = 64 * 2**20  # the JSON header of a model or a shard


def check_pixel_count(height: int, width: int) -> None:
    """Refuse an image by its header."""
    if height * width > MAX_PIXELS:
        raise InputError(
            f"{width}x{height} pixels is over the limit of {MAX_PIXELS // 10**6} megapixels; "
            "for a slide, give `Tiling.mpp` to work tile by tile"
        )
