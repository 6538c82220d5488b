"""Apply a model that was fitted on images across a slide, field by field."""

import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.spatial import KDTree
from torch import Tensor

from torchmil.annotator.annotation import Annotation
from torchmil.annotator.maps.slide_grid import GridScores, field_grid, join_fields
from torchmil.annotator.model import Model
from torchmil.annotator.predicting import Predictor, Scores
from torchmil.core.bags import Bags
from torchmil.core.errors import InputError, listing, reraise
from torchmil.core.layouts import Tiles
from torchmil.core.progress import Progress
from torchmil.core.types import Record
from torchmil.extraction.tiles import lay_tiles, most_tiles, read_tiles
from torchmil.extraction.views import Batch, View
from torchmil.inputs.base import Inputs
from torchmil.inputs.images import Images
from torchmil.io.labels.cells import term_key
from torchmil.io.slides.slide import Slide
from torchmil.io.slides.tiling import Tiling, tissue_shares
from torchmil.tasks import TASKS
from torchmil.tasks.measures import is_called

# One solid lesion may matter more than all the rest of a slide.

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


# The sweep.

_FIELDS_AT_ONCE = 64
_SMALLEST_MAP = 32
_LEAST_TISSUE = 0.25  # of a field
_OVERLAP = 0.5  # unless the tiling names one


class Swept(NamedTuple):
    """A slide's map, its confidences or NaN for no call, and how many fields it has."""

    scores: GridScores
    confidences: np.ndarray
    fields: int


class Sweep(Predictor):
    """Serves `Slides` both as their extractor and as their predictor.

    A slide's bag has a row of confidences for each field, and its view has the answer for the whole slide.
    """

    def __init__(self, model: Model, tiling: Tiling) -> None:
        if tiling.stain and not getattr(model.extractor_, "stain", False):
            raise InputError(
                "this model was fitted on images without stain normalisation, so it cannot use it; "
                "leave out `stain`, or fit it with that option"
            )
        if model.learner_.n_covariates:
            raise InputError(
                "this model was fitted on images with covariates, so it cannot go across slides; "
                "fit one on the slides with `Tiling.mpp`"
            )
        assert model.extractor_ is not None
        self.scale = model.extractor_.scale
        working = tiling.mpp * max(1, tiling.size / model.extractor_.size)
        if (wanted := self.scale.nearest_mpp(working)) != working:
            raise InputError(
                f"the model was fitted on fields at {wanted:.3g} microns per pixel, and these would be at "
                f"{working:.3g}; give `Tiling.mpp={wanted * tiling.mpp / working:.3g}`"
            )
        super().__init__(model)
        self.lesion = lesion_column(model.lesion, model.task_, model.terms_)

    def extract_slide(self, slide: Slide, tiling: Tiling, progress: Progress) -> tuple[Bags, View]:
        """Annotate each field as an image, and blend the fields' maps into the slide's."""
        tiling = replace(tiling, overlap=_OVERLAP if tiling.overlap is None else tiling.overlap)
        layout = lay_tiles(slide, tiling)
        grid, side = field_grid(layout, tiling.size, len(self.model.terms_))
        predictor = Predictor(self.model)
        rows: list[list[float]] = []

        def maps() -> Iterator[np.ndarray]:
            step = most_tiles(_FIELDS_AT_ONCE, tiling.size)
            with closing(
                read_tiles(slide, layout, tiling.size, step, torch.device("cpu"), progress)
            ) as batches:
                for tiles in batches:
                    fields = Images(list(tiles)).through(self.model.extractor_, False)
                    for _, field in predictor.annotate(fields, fields.read(range(len(fields)), reraise)):
                        rows.append(list(field.scores.values()))
                        yield _own_scores(field, side)

        swept = join_fields(layout, grid, len(self.model.terms_) + 1, maps())
        by_field = np.array(rows, dtype=np.float32)
        called = is_called(by_field)
        assert layout.tissue is not None and layout.extent is not None
        tissue = tissue_shares(layout.tissue, slide.size, layout.coords, layout.extent)
        unfamiliar = tissue[called].sum() < tissue.sum() / 2 or not called.any()
        pooled = np.full(by_field.shape[1], np.nan) if unfamiliar else self._pool(by_field, tissue, layout)
        bag = Bags([np.nan_to_num(by_field)], coords=[layout.coords])
        return bag, View(layout, swept=Swept(swept, pooled.astype(np.float32), len(rows)))

    def _pool(self, fields: np.ndarray, tissue: np.ndarray, layout: Tiles) -> np.ndarray:
        """The slide's confidences. Among classes the majority decides, unless a solid patch is a lesion.

        Fields that hold little tissue are unlike those of training, and count only if there are no others.
        """
        called = is_called(fields)
        counted = called & (tissue >= min(_LEAST_TISSUE, tissue[called].max() / 2))
        confidences = self.task.pool(fields[counted])
        if not self.task.exclusive:
            return confidences
        solid = solid_confidences(fields[counted], replace(layout, coords=layout.coords[counted]))
        shown = (solid > 0.5) | (confidences == confidences.max())
        column = deciding_column(layout.slide, self.model.terms_, shown, self.lesion)
        return confidences if column is None else raised(confidences, column, solid[column])

    def check(self, inputs: Inputs, batch: Batch) -> None:
        """The fields were checked as they were annotated."""

    def require_calibration(self) -> None:
        raise InputError(
            "sets, intervals and curves hold for single fields like the training images, and not for whole "
            "slides; leave out `coverage` and `times`, or fit a model on slides with `Tiling.mpp`"
        )

    def answer_columns(self, confidences: np.ndarray) -> Record:
        """An outcome's intervals and curves hold for single fields only, so a slide gets none."""
        columns = super().answer_columns(confidences)
        return columns | {name: [None] * len(confidences) for name in list(columns)[1:]}

    def _joined(self, view: View) -> np.ndarray:
        """The confidences of a slide, or of a patient, for whom a lesion on any one slide counts."""
        swept = [each.swept for each in [part.view for part in view.parts] or [view]]
        slides = np.repeat([each.confidences for each in swept], [each.fields for each in swept], 0).astype(
            float
        )
        if not is_called(slides).all():
            return np.full(slides.shape[1], np.nan)
        confidences = self.task.join_slides(slides)
        if not self.task.exclusive:
            return confidences
        shown = np.isin(np.arange(slides.shape[1]), slides.argmax(1))
        column = deciding_column("a patient's slides", self.model.terms_, shown, self.lesion)
        return confidences if column is None else raised(confidences, column, slides[:, column].max())

    def confidences_of(self, batch: Batch) -> np.ndarray:
        return np.stack(list(map(self._joined, batch.views)), dtype=np.float32)

    def scores(self, batch: Batch) -> Scores:
        confidences = self.confidences_of(batch)
        return Scores(confidences, batch.bags.instances.numpy(), ~is_called(confidences))

    def looks(self, batch: Batch) -> Tensor:
        of_fields = torch.stack([bag.mean(0) for bag in batch.bags])
        return torch.cat([of_fields, torch.from_numpy(self.confidences_of(batch)).nan_to_num()], 1)

    def seen_in_training(self, batch: Batch) -> np.ndarray:
        return np.zeros(len(batch.bags), dtype=bool)


def _own_scores(field: Annotation, side: int) -> np.ndarray:
    """A field's ``(terms + 1, side, side)`` scores, with zeros for the terms that it lacks."""
    found = field.localizer
    drawn = max(side, _SMALLEST_MAP)
    scores = np.zeros((len(found.scores), drawn, drawn), np.float32)
    for column in (*found.called, -1):
        scores[column] = found.term_map(column, drawn, drawn)
    return F.adaptive_avg_pool2d(torch.from_numpy(scores), side).numpy()
