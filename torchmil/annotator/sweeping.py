"""Apply a model that was fitted on images across a slide, field by field."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.annotation import Annotation
from torchmil.annotator import lesions
from torchmil.annotator.model import Model
from torchmil.annotator.predicting import Predictor, Scores
from torchmil.bags import Bags
from torchmil.bags.layouts import Tiles
from torchmil.errors import InputError, reraise
from torchmil.extraction import Batch, View
from torchmil.extraction.tile_laying import lay_tiles
from torchmil.extraction.tile_reading import most_tiles, read_tiles
from torchmil.localization.slide_grid import GridScores, field_grid, join_fields
from torchmil.measures.weighted import is_called
from torchmil.runtime.progress import Progress
from torchmil.slides.slide import Slide
from torchmil.slides.tiling import Tiling, tissue_shares
from torchmil.sources import Images, Inputs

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
        self.lesion = lesions.lesion_column(model.lesion, model.task_, model.terms_)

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
        solid = lesions.solid_confidences(fields[counted], replace(layout, coords=layout.coords[counted]))
        shown = (solid > 0.5) | (confidences == confidences.max())
        column = lesions.deciding_column(layout.slide, self.model.terms_, shown, self.lesion)
        return confidences if column is None else lesions.raised(confidences, column, solid[column])

    def check(self, inputs: Inputs, batch: Batch) -> None:
        """The fields were checked as they were annotated."""

    def require_calibration(self) -> None:
        raise InputError(
            "sets, intervals and curves hold for single fields like the training images, and not for whole "
            "slides; leave out `coverage` and `times`, or fit a model on slides with `Tiling.mpp`"
        )

    def answer_columns(self, confidences: np.ndarray) -> dict[str, list[Any]]:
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
        column = lesions.deciding_column("a patient's slides", self.model.terms_, shown, self.lesion)
        return confidences if column is None else lesions.raised(confidences, column, slides[:, column].max())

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
