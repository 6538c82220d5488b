"""Apply a model that was fitted on images across a slide, field by field."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.annotation import Annotation
from torchmil.annotator.model import Model
from torchmil.annotator.predicting import Predictor, Scores
from torchmil.bags import Bags
from torchmil.errors import InputError, reraise
from torchmil.extraction import Batch, View
from torchmil.extraction.tile_reading import lay_tiles, read_tiles
from torchmil.io.slides.slide import Slide
from torchmil.localization.slide_maps import Blend
from torchmil.runtime.progress import Progress
from torchmil.slides.tiling import Tiling
from torchmil.sources import Images, Source

_FIELDS_AT_ONCE = 64
_SMALLEST_MAP = 32
_OVERLAP = 0.5  # unless the tiling names one


class Sweep(Predictor):
    """Serves `Slides` both as their extractor and as their predictor.

    A slide's bag has a row for each field: ``[the field's confidences | the whole slide's confidences]``.
    The second half survives the merging of a patient's bags, so their slides' answers can be joined.
    """

    def __init__(self, model: Model, tiling: Tiling) -> None:
        if tiling.stain:
            raise InputError(
                "this model was fitted on images without stain normalisation, so it cannot use it"
            )
        super().__init__(model)

    def extract_slide(self, slide: Slide, tiling: Tiling, progress: Progress) -> tuple[Bags, View]:
        """Annotate each field as an image, and blend the fields' maps into the slide's."""
        tiling = replace(tiling, overlap=_OVERLAP if tiling.overlap is None else tiling.overlap)
        layout = lay_tiles(slide, tiling, to_edges=True)
        blend = Blend(layout, tiling.size, len(self.model.terms))
        predictor = Predictor(self.model)
        rows: list[list[float]] = []
        batches = read_tiles(slide, layout, tiling.size, _FIELDS_AT_ONCE, torch.device("cpu"), progress)
        with closing(batches):
            for tiles in batches:
                fields = Images(list(tiles)).through(self.model.extractor, False)
                for _, field in predictor.annotate(fields, fields.read(range(len(fields)), reraise)):
                    blend.add(layout.coords[len(rows)], *_maps(field, blend.side))
                    rows.append(list(field.scores.values()))
        by_field = np.array(rows, dtype=np.float32)
        of_slide = np.broadcast_to(self.task.pool(by_field), by_field.shape)
        bag = Bags([np.hstack([by_field, of_slide])], coords=[layout.coords])
        return bag, View(layout, swept=blend.result())

    def check(self, source: Source, batch: Batch) -> None:
        """The fields were checked as they were annotated."""

    def confidences(self, bags: Bags) -> np.ndarray:
        by_slide = (bag.chunk(2, 1)[1].double().numpy() for bag in bags)
        return np.stack(list(map(self.task.join_slides, by_slide)), dtype=np.float32)

    def scores(self, bags: Bags) -> Scores:
        by_field = bags.instances.chunk(2, 1)[0].numpy()
        return Scores(self.confidences(bags), by_field, np.zeros(len(bags), dtype=bool))

    def looks(self, bags: Bags) -> Tensor:
        return torch.stack([bag.mean(0) for bag in bags])

    def seen_in_training(self, batch: Batch) -> np.ndarray:
        return np.zeros(len(batch.bags), dtype=bool)


def _maps(field: Annotation, side: int) -> tuple[np.ndarray, np.ndarray]:
    """A field's ``(terms, side, side)`` scores, and the share of each cell that its mask gives each term."""
    drawn = max(side, _SMALLEST_MAP)
    scores = np.stack([field.localizer.term_map(column, drawn, drawn) for column in range(len(field.scores))])
    votes = field.localizer.mask(drawn, drawn) == np.arange(len(scores))[:, None, None]
    both = F.adaptive_avg_pool2d(torch.from_numpy(np.stack([scores, votes], dtype=np.float32)), side).numpy()
    return both[0], both[1]
