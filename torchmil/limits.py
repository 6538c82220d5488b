"""Limits on input, set above real use. Each is checked before the memory would be spent."""

from torchmil.errors import InputError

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
