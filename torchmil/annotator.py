"""Join the stages: images to regions to bags to terms."""

import html
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import NotFittedError

from torchmil.annotation import Annotation
from torchmil.errors import InputError, OnError
from torchmil.exemplars import Exemplar, find_exemplars
from torchmil.extraction import Batch, Extractor
from torchmil.inputs import Images, Inputs, Shards, as_inputs
from torchmil.io.atomic import PathLike
from torchmil.io.model_files import write_file
from torchmil.io.shards import EXTRACTOR_FILE
from torchmil.learners.base import Learner
from torchmil.learners.ensemble import Ensemble
from torchmil.learners.targets import to_numpy
from torchmil.progress import Progress, progress_bar
from torchmil.registry import describe
from torchmil.runtime import Device, resolve_device
from torchmil.segmentation.ncut import NCut


class Annotator(BaseEstimator):
    """Learns to annotate images from image-level terms, and shows which region earned each.

    ``images`` is a sequence or a Dataset of paths, PIL images, ``(H, W, C)`` arrays or ``(C, H, W)``
    tensors, of any sizes, and is streamed. It may also be `Bags`, or the path of a folder of images,
    feature files or extracted bags. Results are NumPy arrays on every device.

    Args:
        segmenter: by default ``NCut()``.
        features: a `RegionFeatures`, or anything that one takes.
        learner: by default ``Ensemble()``. ``fit`` works on a clone.
        size: images are worked on with their longer side at most this.
        batch_size: images per batch, by default to suit the device. It shrinks if memory runs out.
        device: "auto" takes a GPU if there is one.
        seed: for the default segmenter and learner.
        progress: whether to show progress bars; by default, on a terminal.

    Attributes:
        terms_: the terms, in column order.
        thresholds_: the confidence that each term needs. Assign to it to trade precision for recall.
        learner_: the fitted learner.
    """

    terms_: list[str]
    learner_: Any
    _extractor: Extractor | None
    _exemplars: list[Exemplar]

    def __init__(
        self,
        segmenter: Any = None,
        features: Any = "classic",
        learner: Any = None,
        *,
        size: int = 384,
        batch_size: int | None = None,
        device: Device = "auto",
        seed: int = 0,
        progress: Progress = None,
    ) -> None:
        self.segmenter, self.features, self.learner, self.size = segmenter, features, learner, size
        self.batch_size, self.device, self.seed, self.progress = batch_size, device, seed, progress

    def fit(self, images: Any, terms: Any, *, groups: Any = None, on_error: OnError | None = None) -> Self:
        """Learn from one list of terms per image, or from `Labels`, a table's path or a dict by image name.

        Those three are matched to files by name. Images in memory have no names, and go by position.

        Args:
            groups: one name per entry of ``terms``, such as a patient; inner folds never split a group.
            on_error: called with the position and the error of each unreadable image, which is then
                left out. Without it, the error is raised.
        """
        inputs = as_inputs(images)
        labelled = inputs.pair(terms, groups)
        if not labelled.labels.terms:
            raise InputError("no image has any term, so there is nothing to learn")
        device = resolve_device(self.device)
        learner = Ensemble(seed=self.seed) if self.learner is None else clone(self.learner, safe=False)
        if isinstance(learner, type) or not hasattr(learner, "predict_proba"):
            raise InputError(f"learner must be a learner such as GPMIL(), got {self.learner!r}")
        extractor = self._new_extractor(inputs)
        batch = inputs.load(extractor, labelled.positions, on_error, self.progress)
        _, labels, groups = labelled.only(batch.positions)
        options: dict[str, Any] = {} if groups is None else {"groups": groups}
        if isinstance(learner, Learner):
            learner.device, options["terms"] = learner.device or str(device), labels.terms
        learner.fit(batch.bags, labels.matrix, **options)
        self._exemplars = find_exemplars(learner, inputs, batch.positions, extractor)
        self.learner_, self.terms_, self._extractor = learner, list(labels.terms), extractor
        return self

    def _new_extractor(self, inputs: Inputs) -> Extractor | None:
        if isinstance(inputs, Shards):
            extractor = Extractor.read(inputs.folder.folder / EXTRACTOR_FILE)
            if self.segmenter is not None or self.features != "classic":
                features = extractor.features if self.features == "classic" else self.features
                asked = Extractor(self.segmenter or extractor.segmenter, features, extractor.size)
                if asked.fingerprint() != inputs.folder.fingerprint:
                    raise InputError(f"{inputs.where}: extracted with another segmenter or other features")
        elif isinstance(inputs, Images):
            segmenter = NCut(seed=self.seed) if self.segmenter is None else self.segmenter
            extractor = Extractor(segmenter, self.features, self.size)
        else:
            return None
        return extractor.place(resolve_device(self.device), self.batch_size)

    def _check_fitted(self) -> None:
        if not hasattr(self, "learner_"):
            raise NotFittedError("this Annotator is not fitted yet: call fit first")

    @property
    def thresholds_(self) -> np.ndarray:
        self._check_fitted()
        found = getattr(self.learner_, "thresholds_", np.full(len(self.terms_), 0.5))
        return to_numpy(found).astype(np.float32)

    @thresholds_.setter
    def thresholds_(self, values: Any) -> None:
        given, count = np.asarray(values, dtype=np.float32), len(self.thresholds_)
        if given.shape not in ((), (count,)) or not ((given >= 0) & (given <= 1)).all():
            raise InputError(f"thresholds must be one number in 0..1, or {count} of them; got {values!r}")
        device = getattr(getattr(self.learner_, "thresholds_", None), "device", "cpu")
        self.learner_.thresholds_ = torch.tensor(np.resize(given, count), device=device)

    def _batches(
        self, inputs: Inputs, positions: Sequence[int], on_error: OnError | None, progress: Progress
    ) -> Iterator[Batch]:
        with progress_bar(len(positions), "annotating", progress) as bar:
            for batch in inputs.batches(self._extractor, positions, on_error):
                self._check_width(inputs, batch)
                yield batch
                bar.update(len(batch.positions))

    def predict_proba(self, images: Any) -> np.ndarray:
        """``(images, terms)`` confidences."""
        self._check_fitted()
        inputs = as_inputs(images)
        parts = [
            to_numpy(self.learner_.predict_proba(batch.bags))
            for batch in self._batches(inputs, range(len(inputs)), None, self.progress)
        ]
        return np.concatenate([np.zeros((0, len(self.terms_))), *parts]).astype(np.float32)

    def predict(self, images: Any) -> np.ndarray:
        """``(images, terms)`` of 0 and 1, by ``thresholds_``."""
        return (self.predict_proba(images) >= self.thresholds_).astype(np.int64)

    def annotate(self, images: Any, *, on_error: OnError | None = None) -> list[Annotation]:
        """One `Annotation` per image. ``on_error`` is as in `fit`."""
        return list(self.iter_annotate(images, on_error=on_error))

    def iter_annotate(self, images: Any, *, on_error: OnError | None = None) -> Iterator[Annotation]:
        """The same as `annotate`, one at a time and in flat memory."""
        self._check_fitted()
        inputs = as_inputs(images)
        return (
            result for _, result in self._annotations(inputs, range(len(inputs)), on_error, self.progress)
        )

    def _annotations(
        self, inputs: Inputs, positions: Sequence[int], on_error: OnError | None, progress: Progress
    ) -> Iterator[tuple[int, Annotation]]:
        for batch in self._batches(inputs, positions, on_error, progress):
            yield from zip(batch.positions, self._annotate_batch(inputs, batch))

    def _check_width(self, inputs: Inputs, batch: Batch) -> None:
        width = getattr(self.learner_, "n_features_in_", batch.bags.width)
        if batch.bags.width != width:
            raise InputError(
                f"{inputs.where}: {inputs.names[batch.positions[0]]!r} has {batch.bags.width} "
                f"features per instance, but the model was fitted on {width}"
            )

    def _annotate_batch(self, inputs: Inputs, batch: Batch) -> list[Annotation]:
        self._check_width(inputs, batch)
        bags, edges, thresholds = batch.bags, batch.bags.host_starts[1:], self.thresholds_
        if isinstance(self.learner_, Learner):
            confidences, by_region = map(to_numpy, self.learner_.predict_with_instances(bags))
        else:
            confidences = to_numpy(self.learner_.predict_proba(bags))
            by_region = np.concatenate([to_numpy(part) for part in self.learner_.instance_scores(bags)])
        region_scores = np.split(by_region.astype(np.float32), edges)
        coords = None if bags.coords is None else np.split(to_numpy(bags.coords), edges)
        return [
            Annotation(
                inputs.names[position],
                [self.terms_[t] for t in np.argsort(-row, kind="stable") if row[t] >= thresholds[t]],
                dict(zip(self.terms_, row.tolist())),
                region_scores[i],
                None if coords is None else coords[i],
                None if batch.cuts is None else batch.cuts[i],
                None if batch.pictures is None else batch.pictures[i],
            )
            for i, (position, row) in enumerate(zip(batch.positions, confidences.astype(np.float32)))
        ]

    def to(self, device: Device) -> Self:
        """Move to another device."""
        resolved = resolve_device(device)
        self.device = device
        if hasattr(self, "learner_"):
            if hasattr(self.learner_, "to"):
                self.learner_.to(resolved)
            if self._extractor is not None:
                self._extractor.place(resolved, self.batch_size)
        return self

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, atomically, with all that ``torchmil.load`` needs to annotate."""
        self._check_fitted()
        if not isinstance(self.learner_, torch.nn.Module):
            raise InputError(f"{type(self.learner_).__name__} is not a torch module, so it cannot be saved")
        tensors = dict(self.learner_.state_dict(prefix="learner."))
        if self._extractor is not None:
            tensors |= self._extractor.state_dict(prefix="extractor.")
        for i, exemplar in enumerate(self._exemplars):
            if exemplar.picture:
                tensors[f"exemplar.{i}"] = torch.frombuffer(bytearray(exemplar.picture), dtype=torch.uint8)
        record = {
            "terms": self.terms_,
            "seed": self.seed,
            "learner": describe(self.learner_),
            "extractor": self._extractor and self._extractor.description(),
            "exemplars": [exemplar._replace(picture=None)._asdict() for exemplar in self._exemplars],
        }
        write_file(path, "annotator", record, tensors)

    def _repr_mimebundle_(self, **kwargs: Any) -> dict[str, str]:
        """In a notebook, a fitted Annotator shows its stages and its terms."""
        if not hasattr(self, "learner_"):
            return dict(super()._repr_mimebundle_(**kwargs))
        rows = {"learner": repr(self.learner_)}
        if self._extractor is not None:
            features = getattr(self._extractor.features, "names", [type(self._extractor.features).__name__])
            rows = {"regions": repr(self._extractor.segmenter), "features": ", ".join(features), **rows}
        rows["terms (threshold)"] = ", ".join(
            f"{t} ({cut:.2f})" for t, cut in zip(self.terms_, self.thresholds_)
        )
        cell = '<tr><th style="text-align:left">{}</th><td style="text-align:left">{}</td></tr>'
        body = "".join(cell.format(name, html.escape(text)) for name, text in rows.items())
        table = (
            f'<table class="tex2jax_ignore mathjax_ignore"><caption>Fitted Annotator</caption>{body}</table>'
        )
        return {"text/plain": repr(self), "text/html": table}
