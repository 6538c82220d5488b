"""One solid lesion may matter more than all the rest of a slide."""

import warnings

import numpy as np
from scipy.spatial import KDTree

from torchmil.bags.layouts import Tiles
from torchmil.errors import InputError, listing
from torchmil.io.labels.marks import term_key
from torchmil.tasks import TASKS

_FEWEST_FIELDS = 3  # in a solid patch
_HEALTHY = {"benign", "normal", "healthy", "negative", "background", "none", "no", "0"}


def lesion_column(lesion: str | None, task: str, terms: list[str]) -> int | None:
    """The column of the class that one solid patch decides for, if one is named."""
    if lesion is None:
        return None
    if not TASKS[task].exclusive:
        raise InputError("--lesion is for classes; a slide gets a term from its most confident fields anyway")
    keys = list(map(term_key, terms))
    if term_key(str(lesion)) not in keys:
        raise InputError(f"--lesion must be one of the classes {listing(terms)}, got {lesion!r}")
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


def warn_of_hidden_lesion(
    name: object, terms: list[str], fields: np.ndarray, solid: np.ndarray, called: int
) -> None:
    """Warn if a solid patch has another class than the slide, unless its name says that it is healthy."""
    for column in np.flatnonzero(solid > 0.5):
        if column != called and term_key(terms[column]) not in _HEALTHY:
            share = (fields.argmax(1) == column).mean()
            warnings.warn(
                f"{name}: is called {terms[called]!r} by the majority, but {share:.0%} of its fields are "
                f"{terms[column]!r}, some in a solid patch; to let one patch decide, give "
                f"--lesion {terms[column]!r}",
                stacklevel=2,
            )
