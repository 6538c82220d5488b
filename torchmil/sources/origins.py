"""What encoded an input's tiles, and at what scale. Features of another origin give confident nonsense."""

import re
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from torchmil.errors import listing

Origin = dict[str, Any]
"""The ``encoder``, the ``mpp`` and the ``size`` of tiles, as far as they are known."""


def origin_differences(found: Origin, expected: Origin) -> str:
    """How two origins differ, in words, or "". A scale from a magnification is only good to about 15%.

    >>> origin_differences({"encoder": "uni_v1", "mpp": 0.46}, {"encoder": "virchow2", "mpp": 0.5})
    "the encoder 'uni_v1', not 'virchow2'"
    """

    def plain(name: str) -> str:
        return re.sub(r"[\W_]", "", re.split("[:/]", name)[-1]).casefold()

    tests = {
        "encoder": (lambda a, b: plain(a) != plain(b), "the encoder {!r}, not {!r}"),
        "mpp": (lambda a, b: abs(np.log(a / b)) > 0.15, "{:.3g} microns per pixel, not {:.3g}"),
        "size": (lambda a, b: a != b, "tiles of {} pixels, not {}"),
    }
    return " and ".join(
        words.format(found[key], expected[key])
        for key, (differ, words) in tests.items()
        if key in found and key in expected and differ(found[key], expected[key])
    )


def common_origin(origins: Mapping[str, Origin]) -> Origin:
    """The usual origin among some named files. A warning names those that have another."""
    keys = [tuple(origin.items()) for origin in origins.values() if origin]
    usual = dict(Counter(keys).most_common(1)[0][0]) if keys else {}
    if odd := {name: how for name, each in origins.items() if (how := origin_differences(each, usual))}:
        warnings.warn(
            f"{listing(odd, 3)}: extracted unlike the other files, with {next(iter(odd.values()))}",
            stacklevel=2,
        )
    return usual
