"""A report is sent to others, so it names files without the folders of its author's machine."""

import os
import re
from collections import Counter
from pathlib import Path

_ROOT = re.compile(r"""(?<![^\s'"(\[=])(?:[A-Za-z]:[\\/]|~?/|\\\\|\.\.[\\/])""")
_SEPARATOR = re.compile(r"[\\/]+")
_FOLDERS = re.compile(r"""[^\s'"]*[\\/](?=[^\s'"])""")


def without_folders(text: str) -> str:
    """The text with each full path cut down to its last name.

    >>> without_folders("/home/jane/labels.csv: has no row for 'train/a.png'")
    "labels.csv: has no row for 'train/a.png'"
    """
    start = 0
    while root := _ROOT.search(text, start):
        start = root.start()
        end = _end_of_folders(text, root)
        text = text[:start] + text[end:]
        start += 1
    return text


def _end_of_folders(text: str, root: re.Match[str]) -> int:
    """A folder's name may hold spaces, so those that exist are known by that, and others by their looks."""
    start = root.start()
    ends = [each.end() for each in _SEPARATOR.finditer(text, root.end())]
    real = [end for end in ends if text[end : end + 1].strip() and os.path.isdir(text[start:end])]
    apparent = _FOLDERS.match(text, max(real, default=start))
    return apparent.end() if apparent else max(real, default=start)


def short_names(names: list[str]) -> list[str]:
    """Inputs' names, in which a full path keeps only the folders that tell it from another."""
    short = list(map(without_folders, names))
    shared = {name for name, count in Counter(short).items() if count > 1}
    clashing = [i for i, name in enumerate(names) if short[i] in shared and os.path.isabs(name)]
    if len(clashing) > 1:
        common = os.path.commonpath([os.path.dirname(names[i]) for i in clashing])
        for i in clashing:
            short[i] = Path(names[i]).relative_to(common).as_posix()
    return short
