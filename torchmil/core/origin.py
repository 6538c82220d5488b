"""What a stored thing was made from and how, and the one comparison that tells two such things apart.

Shards, ``.h5`` files, checkpoints and models each give an `Origin`. Other programs' files give part of one.
"""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from operator import eq
from typing import Any, NamedTuple

import numpy as np

from torchmil.core.errors import InputError, listing
from torchmil.core.types import Record

Origin = Record
"""Facts, under the keys of `_FACTS`. What is not known is absent."""

# What TRIDENT and STAMP call an encoder, and its name on the hub, each in plain letters.
_ALIASES = {
    "univ1": "uni",
    "mahmooduni": "uni",
    "univ2": "uni2h",
    "uni2": "uni2h",
    "gigapath": "provgigapath",
    "virchowfull": "virchow",
    "virchow2full": "virchow2",
    "conchv1": "conch",
    "mahmoodconch": "conch",
    "conch15": "conchv15",
}


def encoder_key(name: str) -> str:
    """What one encoder's names have in common. STAMP adds a hash of its own code.

    >>> {encoder_key(name) for name in ("timm:MahmoodLab/UNI2-h", "uni_v2", "uni2-02627079")}
    {'uni2h'}
    """
    bare = re.sub(r"(@.*|-[0-9a-f]{8})$", "", re.split("[:/]", name)[-1])
    letters = re.sub(r"[\W_]", "", bare).casefold()
    return _ALIASES.get(letters, letters)


class _Fact(NamedTuple):
    """How to compare one fact, and how to say that it differs.

    Attributes:
        words: a pattern for the value that was found and the one that was expected.
        option: what sets it on the command line.
        harmless: whether it only decides which tiles there are, and not what their features mean.
    """

    words: str
    option: str = ""
    same: Callable[[Any, Any], bool] = lambda a, b: a == b
    harmless: bool = False


def _same_encoders(first: str, second: str) -> bool:
    return list(map(encoder_key, first.split("+"))) == list(map(encoder_key, second.split("+")))


def _same_scale(first: float, second: float) -> bool:
    """Scanners of one magnification differ by about 15%."""
    return bool(abs(np.log(first / second)) <= 0.15)


def _same_numbers(first: Any, second: Any) -> bool:
    """But for rounding, which varies between runs on a GPU."""
    return np.shape(first) == np.shape(second) and np.allclose(first, second, rtol=1e-4, atol=1e-5)


_FACTS = {
    # Of bags
    "instances": _Fact("{} as instances, not {}", "`Tiling.mpp`"),
    "encoder": _Fact("the encoder {!r}, not {!r}", "`features`", _same_encoders),
    "weights": _Fact("other backbone weights or preprocessing", "`features`"),
    "mpp": _Fact("{:.3g} microns per pixel, not {:.3g}", "`Tiling.mpp`", _same_scale),
    "size": _Fact("tiles of {} pixels, not {}", "`Tiling.size`"),
    "overlap": _Fact("an overlap of {:g}, not {:g}", "`Tiling.overlap`", harmless=True),
    "min_tissue": _Fact("tiles of at least {:.0%} tissue, not {:.0%}", "`Tiling.min_tissue`", harmless=True),
    "stain": _Fact("stain normalisation {}, not {}", "`stain`"),
    "keep_ink": _Fact("keeping of ink {}, not {}", "`Tiling.keep_ink`", harmless=True),
    "srgb": _Fact("conversion to sRGB {}, not {}", "`srgb`"),
    "bits": _Fact("pixels of {} bits, not {}", "`bits`"),
    "segmenter": _Fact("another segmenter", "`segmenter`, `regions` and `affinity`"),
    "working_size": _Fact("a working size of {}, not {}", "`size`"),
    "fingerprint": _Fact("other options", "`stain` or another option"),  # all that some .h5 files record
    # Of a training run
    "learner": _Fact("another learner, or other settings of it"),
    "labels": _Fact("other labels"),
    "training": _Fact("other training bags", same=_same_numbers),
    "validation": _Fact("other validation bags", same=_same_numbers),
}


class Differences(NamedTuple):
    """The facts in which two origins differ. As text it names them, and it is false if there are none."""

    found: Origin
    expected: Origin
    keys: list[str]

    def __bool__(self) -> bool:
        return bool(self.keys)

    def __str__(self) -> str:
        return " and ".join(
            _FACTS[key].words.format(_shown(self.found[key]), _shown(self.expected[key])) for key in self.keys
        )

    @property
    def harmful(self) -> "Differences":
        """Those that give the features another meaning."""
        keys = [key for key in self.keys if not _FACTS[key].harmless]
        if self._may_show_the_same_tissue():
            keys = [key for key in keys if key not in ("mpp", "size")]
        return self._replace(keys=keys)

    def _may_show_the_same_tissue(self) -> bool:
        """Other programs resize each tile for the encoder, and know its scale only from a magnification."""
        both = self.found, self.expected
        if all("weights" in origin for origin in both):  # torchmil made both
            return False
        if not all("mpp" in origin for origin in both):
            return True
        has_sizes = all("size" in origin for origin in both)
        first, second = (origin["mpp"] * (origin["size"] if has_sizes else 1) for origin in both)
        return bool(abs(np.log(first / second)) <= 0.3)

    @property
    def options(self) -> str:
        return ", ".join(dict.fromkeys(_FACTS[key].option for key in self.keys))


def _shown(value: Any) -> Any:
    return ("off", "on")[value] if isinstance(value, bool) else value


def differences(found: Origin, expected: Origin, *, exact: bool = False) -> Differences:
    """Compare the facts that both know. With ``exact``, no other name or nearby scale passes for the same.

    >>> str(differences({"encoder": "uni_v1", "mpp": 0.46}, {"encoder": "virchow2", "mpp": 0.5, "size": 224}))
    "the encoder 'uni_v1', not 'virchow2'"
    """
    shared = [key for key in _FACTS if key in found and key in expected]
    keys = [key for key in shared if not (eq if exact else _FACTS[key].same)(found[key], expected[key])]
    if "instances" in keys:
        keys = ["instances"]  # of which the others follow
    if "encoder" in keys and "weights" in keys:
        keys.remove("weights")
    if "fingerprint" in keys and (len(keys) > 1 or "weights" in shared):
        keys.remove("fingerprint")
    return Differences(found, expected, keys)


def common_origin(origins: Mapping[str, Origin]) -> Origin:
    """The usual origin among some named files, with all that any of them states. They must agree."""
    keys = [tuple(origin.items()) for origin in origins.values() if origin]
    usual: Origin = {}
    for stated, _ in Counter(keys).most_common():
        usual = dict(stated) | usual
    if odd := {name: how for name, each in origins.items() if (how := differences(each, usual).harmful)}:
        how = next(iter(odd.values()))
        raise InputError(
            f"{listing(odd, 3)}: extracted unlike the other files, with {how}; "
            f"extract all alike ({how.options}), or leave those out"
        )
    return usual


def check_bags(name: object, found: Origin, expected: Origin) -> None:
    """Refuse bags of another origin than a model's training bags, since they give confident nonsense."""
    if how := differences(found, expected).harmful:
        raise InputError(
            f"{name}: extracted with {how} as the model's training inputs were; extract it again as those "
            f"were ({how.options})"
        )
    if "size" in (how := differences(found, expected)).keys and not all("mpp" in each for each in how[:2]):
        warnings.warn(
            f"{name}: has {how}, and no stated scale; check that both show as much tissue", stacklevel=2
        )
