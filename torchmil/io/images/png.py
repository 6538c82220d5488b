"""PNG files that Pillow refuses for the size of their metadata."""

import struct
import zlib
from contextlib import suppress

_METADATA = (b"iCCP", b"zTXt", b"iTXt", b"tEXt")
_BUDGET = 2**20 - 1024  # for all of it, unpacked


def without_large_metadata(content: bytes) -> bytes:
    """The same picture, without its colour profile and large texts. Small ones may hold its orientation."""
    kept, at, left = [content[:8]], 8, _BUDGET
    while at + 8 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, at)
        chunk = content[at : at + length + 12]
        at += length + 12
        if kind in _METADATA:
            if kind == b"iCCP" or (size := _unpacked_size(kind, chunk[8:-4])) > left:
                continue
            left -= size
        kept.append(chunk)
    return b"".join(kept)


def _unpacked_size(kind: bytes, data: bytes) -> int:
    rest = data.partition(b"\0")[2]  # after the keyword
    if kind == b"tEXt" or (kind == b"iTXt" and rest[:1] == b"\0"):
        return len(data)
    packed = rest[1:] if kind == b"zTXt" else rest[2:].split(b"\0", 2)[-1]
    with suppress(zlib.error):
        return len(zlib.decompressobj().decompress(packed, _BUDGET + 1))
    return _BUDGET + 1
