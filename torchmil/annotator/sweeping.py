"""Apply a model that was fitted on images across a slide, field by field."""

import warnings
from collections.abc import Sequence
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
from torchmil.localization.slide_maps import Blend
from torchmil.runtime.progress import Progress
from torchmil.slides.slide import Slide
from torchmil.slides.tiling import Tiling
from torchmil.sources import Images, Source

_FIELDS_AT_ONCE = 64
_SMALLEST_MAP = 32
_MOSTLY = 0.9  # of its fields are unfamiliar, if a slide is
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
        super().__init__(model)
        self.lesion = lesions.lesion_column(model.lesion, model.task, model.terms)

    def extract_slide(self, slide: Slide, tiling: Tiling, progress: Progress) -> tuple[Bags, View]:
        """Annotate each field as an image, and blend the fields' maps into the slide's."""
        tiling = replace(tiling, overlap=_OVERLAP if tiling.overlap is None else tiling.overlap)
        layout = lay_tiles(slide, tiling, to_edges=True)
        blend = Blend(layout, tiling.size, len(self.model.terms))
        predictor = Predictor(self.model)
        rows: list[list[float]] = []
        unfamiliar = 0
        step = most_tiles(_FIELDS_AT_ONCE, tiling.size)
        batches = read_tiles(slide, layout, tiling.size, step, torch.device("cpu"), progress)
        with closing(batches):
            for tiles in batches:
                fields = Images(list(tiles)).through(self.model.extractor, False)
                for _, field in predictor.annotate(fields, fields.read(range(len(fields)), reraise)):
                    blend.add(layout.coords[len(rows)], *self._maps(field, blend.side))
                    rows.append(list(field.scores.values()))
                    unfamiliar += field.unfamiliar
        by_field = np.array(rows, dtype=np.float32)
        of_slide = np.append(self._pool(by_field, layout), unfamiliar >= _MOSTLY * len(rows))
        table = np.hstack([by_field, np.tile(of_slide, (len(rows), 1))], dtype=np.float32)
        return Bags([table], coords=[layout.coords]), View(layout, swept=blend.result())

    def _pool(self, fields: np.ndarray, layout: Tiles) -> np.ndarray:
        """The slide's confidences. Among classes the majority decides, unless one is the lesion."""
        confidences = self.task.pool(fields)
        if not self.task.exclusive:
            return confidences
        solid = lesions.solid_confidences(fields, layout)
        if self.lesion is not None:
            return lesions.raised(confidences, self.lesion, solid[self.lesion])
        lesions.warn_of_hidden_lesion(
            layout.slide, self.model.terms, fields, solid, int(confidences.argmax())
        )
        return confidences

    def check(self, source: Source, batch: Batch) -> None:
        """The fields were checked as they were annotated."""

    def ask_for(self, coverage: float | None, times: Sequence[float] = ()) -> None:
        super().ask_for(coverage, times)
        if self.task.is_outcome:
            warnings.warn(
                "a slide gets the mean of its fields, and the intervals or curves hold only for single "
                "fields like the training images; for ones that hold, fit a model on slides with --mpp",
                stacklevel=2,
            )
        elif coverage is not None:
            warnings.warn(
                "--coverage holds for single fields like the training images, and not for whole slides, so "
                "these sets promise nothing; leave it out, or fit a model on slides with --mpp",
                stacklevel=2,
            )

    def confidences(self, bags: Bags, positions: Any) -> np.ndarray:
        joined = []
        for bag in bags:
            slides = bag[:, len(self.model.terms) : -1].double().numpy()
            confidences = self.task.join_slides(slides)
            if self.lesion is not None:  # on any one of a patient's slides
                confidences = lesions.raised(confidences, self.lesion, slides[:, self.lesion].max())
            joined.append(confidences)
        return np.stack(joined, dtype=np.float32)

    def scores(self, batch: Batch) -> Scores:
        by_field = batch.bags.instances[:, : len(self.model.terms)].numpy()
        unfamiliar = np.array([bool(bag[:, -1].all()) for bag in batch.bags])
        return Scores(self.confidences(batch.bags, batch.positions), by_field, unfamiliar)

    def looks(self, bags: Bags) -> Tensor:
        return torch.stack([bag.mean(0) for bag in bags])

    def seen_in_training(self, batch: Batch) -> np.ndarray:
        return np.zeros(len(batch.bags), dtype=bool)

    def _maps(self, field: Annotation, side: int) -> tuple[np.ndarray, np.ndarray]:
        """A field's ``(terms, side, side)`` scores, and its votes for the slide's mask."""
        found = field.localizer
        terms = len(self.model.terms)
        drawn = max(side, _SMALLEST_MAP)
        if self.model.mask_model is None:
            scores = np.stack([found.term_map(column, drawn, drawn) for column in range(terms)])
            votes = found.mask(drawn, drawn) == np.arange(terms)[:, None, None]
        else:
            scores = np.zeros((terms, drawn, drawn))
            for column in found.earned:
                scores[column] = found.term_map(column, drawn, drawn)
            votes = scores
        both = F.adaptive_avg_pool2d(torch.from_numpy(np.stack([scores, votes], dtype=np.float32)), side)
        return both[0].numpy(), both[1].numpy()
