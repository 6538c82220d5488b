"""Progress bars, on stderr."""

import sys
from typing import Any

Progress = bool | None
"""True shows bars, False hides them, and None shows them on a terminal."""


def progress_bar(total: int, action: str, progress: Progress, unit: str = "image") -> Any:
    """A tqdm bar that appears only once the work takes a while, and writes rarely to a log."""
    from tqdm import tqdm

    terminal = sys.stderr is not None and sys.stderr.isatty()
    return tqdm(
        total=total,
        desc=action,
        unit=unit,
        disable=not (terminal if progress is None else progress),
        delay=0.3 if terminal else 3,
        mininterval=0.1 if terminal else 5,
    )
