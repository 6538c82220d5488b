"""Start and end the process without Python's search for garbage, which finds none then."""

import atexit
import gc
from functools import cache
from importlib import import_module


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
