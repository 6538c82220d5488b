"""Apply a model that was fitted on images across a slide, field by field."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F

from torchmil.annotation import Annotation
from torchmil.errors import InputError, MissingExtraError, OnError, reraise
from torchmil.extraction.tiles import lay_tiles, open_item, read_tiles, tile_progress
from torchmil.inputs import Images, Inputs
from torchmil.io.slides.slide import Slide
from torchmil.slides.maps import Blend
from torchmil.slides.tiling import Tiling

if TYPE_CHECKING:
    from torchmil.annotator.estimator import Annotator

_FIELDS_AT_ONCE = 64
_SMALLEST_MAP = 32
_TOP_SHARE = 0.01


def sweep(
    annotator: "Annotator", inputs: Inputs, positions: Iterable[int], on_error: OnError | None
) -> Iterator[tuple[int, Annotation]]:
    """Each slide's annotation. Its instances are its fields, and their scores the fields' confidences."""
    tiling = annotator.tiling
    if not isinstance(tiling, Tiling):
        raise InputError(f"tiling must be a Tiling, such as Tiling(mpp=0.5), got {tiling!r}")
    if not isinstance(inputs, Images):
        raise InputError(f"{inputs.where}: a model that was fitted on images takes slides one by one")
    if tiling.stain:
        raise InputError("this model was fitted on images without stain normalisation, so it cannot use it")
    tiling = replace(tiling, overlap=0.5 if tiling.overlap is None else tiling.overlap)
    for position in positions:
        try:
            with open_item(inputs.items[position], position, tiling) as slide:
                result = _sweep_slide(annotator, slide, tiling, inputs.names[position])
        except MissingExtraError:
            raise
        except InputError as error:
            (on_error or reraise)(position, error)
        else:
            yield position, result


def _sweep_slide(annotator: "Annotator", slide: Slide, tiling: Tiling, name: str) -> Annotation:
    terms, layout = annotator.terms_, lay_tiles(slide, tiling, to_edges=True)
    blend, rows = Blend(layout, tiling.size, len(terms)), list[list[float]]()
    with (
        closing(read_tiles(slide, layout, tiling.size, _FIELDS_AT_ONCE, torch.device("cpu"))) as batches,
        tile_progress(slide, len(layout.coords), annotator.progress) as bar,
    ):
        for tiles in batches:
            fields = Images(list(tiles))
            for batch in fields.batches(annotator.extractor_, range(len(fields)), None):
                for field in annotator.annotate_batch(fields, batch):
                    blend.add(layout.coords[len(rows)], *_maps(field, blend.side))
                    rows.append(list(field.scores.values()))
            bar.update(len(tiles))
    by_field = np.array(rows, dtype=np.float32)
    confidence = _pool(annotator.task_)(by_field)
    chosen = annotator.decide(confidence[None])[0]
    return Annotation(
        name,
        [terms[t] for t in np.argsort(-confidence, kind="stable") if chosen[t]],
        dict(zip(terms, confidence.tolist())),
        by_field,
        layout.coords,
        layout,
        swept=blend.result(),
    )


def _pool(task: str) -> Callable[[np.ndarray], np.ndarray]:
    """A slide's class goes by all its fields. It has a term if its most confident 1% of fields do."""
    if task == "classes":
        return lambda scores: scores.mean(0)
    return lambda scores: np.sort(scores, 0)[-max(3, round(_TOP_SHARE * len(scores))) :].mean(0)


def _maps(field: Annotation, side: int) -> tuple[np.ndarray, np.ndarray]:
    localizer, drawn = field.localizer, max(side, _SMALLEST_MAP)
    scores = np.stack([localizer.term_map(column, drawn, drawn) for column in range(len(field.scores))])
    votes = localizer.mask(drawn, drawn) == np.arange(len(scores))[:, None, None]
    both = F.adaptive_avg_pool2d(torch.from_numpy(np.stack([scores, votes], dtype=np.float32)), side).numpy()
    return both[0], both[1]
