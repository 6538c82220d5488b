"""The part of an Annotator that turns a batch of bags into annotations."""

from typing import Any

import numpy as np
import torch

from torchmil.annotation import Annotation
from torchmil.annotator.deciding import Deciding
from torchmil.bags import Bags
from torchmil.decisions.tasks import TASKS
from torchmil.errors import InputError
from torchmil.extraction import Batch, Extractor
from torchmil.inputs import Inputs
from torchmil.inputs.slides import Origin, check_origin
from torchmil.learners.core.base import Learner
from torchmil.localization.locating import localizer
from torchmil.localization.region_model import RegionModel
from torchmil.runtime.arrays import to_numpy


class Answering(Deciding):
    """Runs the learner and the model of regions on bags that have already been read."""

    origin_: Origin | None = None
    region_model_: RegionModel | None = None
    extractor_: Extractor | None

    def _term_columns(self, columns: Any) -> np.ndarray:
        found = to_numpy(columns)
        return self.learner_.task.term_columns(found) if isinstance(self.learner_, Learner) else found

    def _confidences(self, probabilities: Any, bags: Bags) -> tuple[np.ndarray, np.ndarray]:
        """The confidences, and which bags are unlike any in training. Those have no terms, but some class."""
        found = TASKS[self.task_]().link(torch.from_numpy(self._term_columns(probabilities))).float().numpy()
        strange = (
            np.zeros(len(bags), bool) if self.region_model_ is None else self.region_model_.strange(bags)
        )
        return found if self.task_ == "classes" else found * ~strange[:, None], strange

    def _check_width(self, inputs: Inputs, batch: Batch) -> None:
        width = getattr(self.learner_, "n_features_in_", batch.bags.width)
        if batch.bags.width != width:
            raise InputError(
                f"{inputs.where}: {inputs.names[batch.positions[0]]!r} has {batch.bags.width} "
                f"features per instance, but the model was fitted on {width}"
            )
        check_origin(inputs, batch.positions, self.origin_)

    def annotate_batch(self, inputs: Inputs, batch: Batch) -> list[Annotation]:
        """The annotations of bags that have already been read from ``inputs``."""
        self._check_width(inputs, batch)
        bags, edges = batch.bags, batch.bags.host_starts[1:]
        if isinstance(self.learner_, Learner):
            (confidences, by_region), seen = (
                self.learner_.predict_with_instances(bags),
                self.learner_.recognizes(bags),
            )
        else:
            confidences, seen = self.learner_.predict_proba(bags), np.zeros(len(bags), dtype=bool)
            by_region = np.concatenate([to_numpy(part) for part in self.learner_.instance_scores(bags)])
        confidences, strange = self._confidences(confidences, bags)
        chosen = self.decide(confidences)
        terms, earned = self._ranked(confidences, chosen), chosen & ~strange[:, None]
        if self.region_model_ is not None:
            by_region = self.region_model_.refine(bags, by_region)
        region_scores = np.split(self._term_columns(by_region).astype(np.float32), edges)
        coords = None if bags.coords is None else np.split(to_numpy(bags.coords), edges)
        return [
            Annotation(
                inputs.names[position],
                terms[i],
                dict(zip(self.terms_, confidences[i].tolist())),
                region_scores[i],
                None if coords is None else coords[i],
                batch.layouts[i],
                batch.pictures[i] if batch.pictures else None,
                bool(seen[i]),
                exclusive=self.task_ == "classes",
                unfamiliar=bool(strange[i]),
                located=localizer(
                    inputs,
                    batch,
                    i,
                    region_scores[i],
                    np.flatnonzero(earned[i]).tolist(),
                    self.extractor_,
                    self.region_model_,
                ),
            )
            for i, position in enumerate(batch.positions)
        ]
