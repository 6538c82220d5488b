"""How loops are compiled and cached."""

import atexit
import inspect
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba

# Loops allocate nothing, so they need no reference counting.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def _compiler(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    def compile_(function: Callable[..., Any]) -> Any:
        # Python calls only the loops that begin with (start, stop). The rest are built into those.
        inner = "start" not in inspect.signature(function).parameters
        loop = numba.njit(function, no_cpython_wrapper=inner, **_OPTIONS, **options)
        if not inner:
            with suppress(RuntimeError):  # neither the install nor the user's cache folder can be written
                loop.enable_caching()
        return loop

    return compile_


exact = _compiler()
"""Rounds as written, so equal pixels give equal results wherever in a row they lie."""

reordered = _compiler(fastmath={"reassoc", "contract", "nsz"})
"""May reorder sums, so that they vectorise."""


@exact
def clear(matrix: Any) -> None:
    for i in range(matrix.shape[0]):
        for j in range(matrix.shape[1]):
            matrix[i, j] = 0


def compile_ahead(loop: Any) -> None:
    """If the cache is cold, have a second process compile the other loops while this one does its own."""
    if (folder := loop.stats.cache_path) and not getattr(sys, "frozen", False):
        _start_helper(folder)


@cache
def _start_helper(folder: str) -> None:
    installed = os.path.getmtime(__file__)
    with suppress(OSError):
        if not any(index.stat().st_mtime > installed for index in Path(folder).glob("*.nbi")):
            quiet: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
            helper = subprocess.Popen([sys.executable, "-P", "-m", __package__], env=environment, **quiet)
            atexit.register(helper.wait)
            atexit.register(helper.kill)
