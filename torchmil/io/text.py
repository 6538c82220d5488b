"""A file's bytes as text."""

import re
import warnings
from pathlib import Path

from charset_normalizer import from_bytes

from torchmil.errors import InputError

# In order of preference. Left to itself, the library takes a few Russian words in UTF-8 for Windows-1252.
_ENCODINGS = ["utf_8", "utf_32", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
_ADVICE = "save the file as UTF-8, or name a label table's encoding with `encoding`, such as cp1251 or gbk"


def decode_text(content: bytes, path: Path, encoding: str | None = None) -> str:
    """Unicode or Windows-1252, or else the named encoding, with any line endings."""
    text = _detected(content, path) if encoding is None else _named(content, path, encoding)
    return text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff").rstrip("\x1a")


def _named(content: bytes, path: Path, encoding: str) -> str:
    try:
        return content.decode(encoding)
    except LookupError as error:
        raise InputError(
            f"the encoding {encoding!r} is unknown; try utf-8, cp1251, gbk or the like"
        ) from error
    except UnicodeError as error:
        raise InputError(f"{path}: not text in {encoding}; give another `encoding` ({error})") from error


def _detected(content: bytes, path: Path) -> str:
    matches = from_bytes(content, cp_isolation=_ENCODINGS, threshold=100.0, preemptive_behaviour=False)
    texts = {each.encoding: str(each) for match in matches for each in (match, *match.submatch)}
    # No table holds NUL, and the wrong kind of UTF-16 leaves none of its punctuation.
    readings = {
        name: text
        for name, text in texts.items()
        if "\0" not in text and (not name.startswith("utf_16_") or re.search("[\n,:]", text))
    }
    if not readings:
        raise InputError(f"{path}: not text in UTF-8, UTF-16 or Windows-1252; {_ADVICE}")
    name = min(readings, key=_ENCODINGS.index)
    if name == "cp1252" and (word := re.search(r"\w{0,20}[^\0-\x7f][^\s,;|\"]{0,20}", readings[name])):
        warnings.warn(
            f"{path}: not Unicode, so it is read as Windows-1252, which gives {word[0]!r}; "
            f"if that is garbled, {_ADVICE}",
            stacklevel=2,
        )
    return readings[name]
