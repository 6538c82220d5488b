"""The training regions that EBMIL chose as prototypes, pictured while the images are still at hand."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from torchmil.core.errors import reraise
from torchmil.core.layouts import RegionMap
from torchmil.inputs.base import Inputs
from torchmil.io.images.pixels import encode
from torchmil.learners.common.base import Learner

_PER_TERM = 6
_SIDE = 112


class Exemplar(NamedTuple):
    """One of a term's weightiest prototypes. Opposite ones are cluster centres, and have no image."""

    term: str
    source: str
    kind: str
    weight: float
    image: str | None
    region: int | None
    picture: bytes | None  # a JPEG thumbnail with all but the region faded


def find_exemplars(learner: Learner, inputs: Inputs, positions: list[int]) -> list[Exemplar]:
    """Empty unless the learner, or a member of it, can ``explain`` itself."""
    explaining = [
        model for model in (learner, *getattr(learner, "members_", ())) if hasattr(model, "explain")
    ]
    chosen = [
        (term, prototype, None if prototype.bag is None else positions[prototype.bag])
        for model in explaining
        for term, prototypes in model.explain().items()
        for kind, count in (("positive", _PER_TERM), ("opposite", _PER_TERM // 2))
        for prototype in [prototype for prototype in prototypes if prototype.kind == kind][:count]
    ]
    pictures = {}
    if inputs.has_pixels and inputs.has_regions:
        wanted = {(position, p.instance) for _, p, position in chosen if position is not None}
        for batch in inputs.read(sorted({position for position, _ in wanted}), reraise):
            for position, (layout, picture, *_) in zip(batch.positions, batch.views):
                assert isinstance(layout, RegionMap) and picture is not None
                for region in (region for owner, region in wanted if owner == position):
                    inside = layout.ids.numpy() == region
                    pictures[position, region] = _spotlight(np.asarray(picture.open()), inside)
    named = inputs.parts is inputs  # a patient's name is an id, which stays out of the model file
    return [
        Exemplar(
            term,
            p.source,
            p.kind,
            p.weight,
            inputs.names[position] if named and position is not None else None,
            p.instance,
            pictures.get((position, p.instance)),  # type: ignore[arg-type]
        )
        for term, p, position in chosen
    ]


def _spotlight(pixels: np.ndarray, inside: np.ndarray) -> bytes:
    picture = Image.fromarray(np.where(inside[..., None], pixels, 204 + pixels // 5))
    picture.thumbnail((_SIDE, _SIDE))
    return encode(picture, "JPEG", quality=80)
