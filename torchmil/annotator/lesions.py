"""One solid lesion may matter more than all the rest of a slide."""

import re

import numpy as np
from scipy.spatial import KDTree

from torchmil.bags.layouts import Tiles
from torchmil.errors import InputError, listing
from torchmil.io.labels.marks import term_key
from torchmil.tasks import TASKS

_FEWEST_FIELDS = 3  # in a solid patch
_HEALTHY = r"(benign|normal|healthy|negative|background|none|not?)(\W.*|_.*)?|non.+|0"
_DISEASED = r"malignan|tumou?r|cancer|carcinoma|lesion|metasta"


def lesion_column(lesion: str | None, task: str, terms: list[str]) -> int | None:
    """The column of the class that one solid patch decides for, if one is named."""
    if lesion is None:
        return None
    if not TASKS[task].exclusive:
        raise InputError("`lesion` is for classes; a slide gets a term from its most confident fields anyway")
    keys = list(map(term_key, terms))
    if term_key(str(lesion)) not in keys:
        raise InputError(f"`lesion` must be one of the classes {listing(terms)}, got {lesion!r}")
    return keys.index(term_key(str(lesion)))


def solid_confidences(fields: np.ndarray, tiles: Tiles) -> np.ndarray:
    """``(T,)``: the highest confidence that all the fields of one patch reach. A patch is two fields wide."""
    assert tiles.extent is not None
    patches = KDTree(tiles.coords).query_ball_point(
        tiles.coords + tiles.extent / 2, tiles.extent / 2 + 1, np.inf
    )
    lowest = [fields[members].min(0) for members in patches if len(members) >= _FEWEST_FIELDS]
    return np.max([np.zeros(fields.shape[1]), *lowest], 0)


def raised(confidences: np.ndarray, column: int, least: float) -> np.ndarray:
    """The classes' confidences with one raised to ``least``, and the others sharing what is left."""
    if confidences[column] >= least:
        return confidences
    result = confidences * (1 - least) / (1 - confidences[column])
    result[column] = least
    return result


def deciding_column(name: object, terms: list[str], shown: np.ndarray, lesion: int | None) -> int | None:
    """The class that decides, given ``(T,)`` booleans for the classes that some part has beyond doubt.

    It is the ``lesion`` if one is named. Otherwise it is the one class that is named like a disease, or the
    one that is not named as healthy. If there are two, the model cannot know which matters more.
    """
    if lesion is not None:
        return lesion
    columns = [int(i) for i in np.flatnonzero(shown) if not re.fullmatch(_HEALTHY, term_key(terms[i]))]
    columns = [i for i in columns if re.search(_DISEASED, term_key(terms[i]))] or columns
    if len(columns) > 1:
        raise InputError(
            f"{name}: has areas of each of {listing(terms[i] for i in columns)}; say which class decides "
            f"for a slide that has it, as in `lesion={terms[columns[-1]]!r}`"
        )
    return columns[0] if columns else None
