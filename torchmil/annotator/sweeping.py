"""Apply a model that was fitted on images across a slide, field by field."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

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
from torchmil.localization.slide_grid import field_grid, join_fields
from torchmil.measures.weighted import is_called
from torchmil.runtime.progress import Progress
from torchmil.slides.slide import Slide
from torchmil.slides.tiling import Tiling, tissue_shares
from torchmil.sources import Images, Source

_FIELDS_AT_ONCE = 64
_SMALLEST_MAP = 32
_LEAST_TISSUE = 0.25  # of a field
_OVERLAP = 0.5  # unless the tiling names one


class Sweep(Predictor):
    """Serves `Slides` both as their extractor and as their predictor.

    A slide's bag has a row for each field: the field's confidences, the whole slide's confidences, and
    whether the slide is unfamiliar. The answers of a patient's slides can so be joined from the merged bag.
    """

    def __init__(self, model: Model, tiling: Tiling) -> None:
        if tiling.stain and not getattr(model.extractor, "stain", False):
            raise InputError(
                "this model was fitted on images without stain normalisation, so it cannot use it; "
                "leave out --stain, or fit it with that option"
            )
        if model.covariate_width:
            raise InputError(
                "this model was fitted on images with covariates, so it cannot go across slides; "
                "fit one on the slides with --mpp"
            )
        assert model.extractor is not None
        self.scale = model.extractor.scale
        working = tiling.mpp * max(1, tiling.size / model.extractor.size)
        if (wanted := self.scale.nearest_mpp(working)) != working:
            raise InputError(
                f"the model was fitted on fields at {wanted:.3g} microns per pixel, and these would be at "
                f"{working:.3g}; give --mpp {wanted * tiling.mpp / working:.3g}"
            )
        super().__init__(model)
        self.lesion = lesions.lesion_column(model.lesion, model.task, model.terms)

    def extract_slide(self, slide: Slide, tiling: Tiling, progress: Progress) -> tuple[Bags, View]:
        """Annotate each field as an image, and blend the fields' maps into the slide's."""
        tiling = replace(tiling, overlap=_OVERLAP if tiling.overlap is None else tiling.overlap)
        layout = lay_tiles(slide, tiling)
        grid, side = field_grid(layout, tiling.size, len(self.model.terms))
        predictor = Predictor(self.model)
        rows: list[list[float]] = []

        def maps() -> Iterator[np.ndarray]:
            step = most_tiles(_FIELDS_AT_ONCE, tiling.size)
            with closing(
                read_tiles(slide, layout, tiling.size, step, torch.device("cpu"), progress)
            ) as batches:
                for tiles in batches:
                    fields = Images(list(tiles)).through(self.model.extractor, False)
                    for _, field in predictor.annotate(fields, fields.read(range(len(fields)), reraise)):
                        rows.append(list(field.scores.values()))
                        yield _own_scores(field, side)

        swept = join_fields(layout, grid, len(self.model.terms) + 1, maps())
        by_field = np.array(rows, dtype=np.float32)
        called = is_called(by_field)
        assert layout.tissue is not None and layout.extent is not None
        tissue = tissue_shares(layout.tissue, slide.size, layout.coords, layout.extent)
        unfamiliar = tissue[called].sum() < tissue.sum() / 2 or not called.any()
        pooled = np.zeros(by_field.shape[1]) if unfamiliar else self._pool(by_field, tissue, layout)
        of_slide = np.tile(np.append(pooled, unfamiliar), (len(rows), 1))
        table = np.hstack([np.nan_to_num(by_field), of_slide], dtype=np.float32)
        return Bags([table], coords=[layout.coords]), View(layout, swept=swept)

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
        column = lesions.deciding_column(layout.slide, self.model.terms, shown, self.lesion)
        return confidences if column is None else lesions.raised(confidences, column, solid[column])

    def check(self, source: Source, batch: Batch) -> None:
        """The fields were checked as they were annotated."""

    def require_calibration(self) -> None:
        raise InputError(
            "sets, intervals and curves hold for single fields like the training images, and not for whole "
            "slides; leave out --coverage and --times, or fit a model on slides with --mpp"
        )

    def answer_columns(self, confidences: np.ndarray) -> dict[str, list[Any]]:
        """An outcome's intervals and curves hold for single fields only, so a slide gets none."""
        columns = super().answer_columns(confidences)
        return columns | {name: [None] * len(confidences) for name in list(columns)[1:]}

    def confidences(self, bags: Bags, positions: Any) -> np.ndarray:
        return np.stack([self._joined(bag) for bag in bags], dtype=np.float32)

    def _joined(self, bag: Tensor) -> np.ndarray:
        """The confidences of a patient, for whom a lesion on any one slide counts."""
        slides = bag[:, len(self.model.terms) : -1].double().numpy()
        if bag[:, -1].any():
            return np.full(slides.shape[1], np.nan)
        confidences = self.task.join_slides(slides)
        if not self.task.exclusive:
            return confidences
        shown = np.isin(np.arange(slides.shape[1]), slides.argmax(1))
        column = lesions.deciding_column("a patient's slides", self.model.terms, shown, self.lesion)
        return confidences if column is None else lesions.raised(confidences, column, slides[:, column].max())

    def confidences_of(self, batch: Batch) -> np.ndarray:
        return self.confidences(batch.bags, batch.positions)

    def scores(self, batch: Batch) -> Scores:
        confidences = self.confidences_of(batch)
        by_field = batch.bags.instances[:, : len(self.model.terms)].numpy()
        return Scores(confidences, by_field, ~is_called(confidences))

    def looks(self, bags: Bags) -> Tensor:
        return torch.stack([bag.mean(0) for bag in bags])

    def seen_in_training(self, batch: Batch) -> np.ndarray:
        return np.zeros(len(batch.bags), dtype=bool)


def _own_scores(field: Annotation, side: int) -> np.ndarray:
    """A field's ``(terms + 1, side, side)`` scores, with zeros for the terms that it has not earned."""
    found = field.localizer
    drawn = max(side, _SMALLEST_MAP)
    scores = np.zeros((len(found.scores), drawn, drawn), np.float32)
    for column in (*found.earned, -1):
        scores[column] = found.term_map(column, drawn, drawn)
    return F.adaptive_avg_pool2d(torch.from_numpy(scores), side).numpy()
