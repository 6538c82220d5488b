"""The Annotator: fitting, streaming inputs through it, saving and loading."""

import html
import inspect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, clone

from torchmil.annotation import Annotation
from torchmil.annotator.answering import Answering
from torchmil.annotator.stages import new_extractor
from torchmil.annotator.sweeping import sweep
from torchmil.decisions.tasks import TASKS, choose_task
from torchmil.errors import InputError, OnError, check_count
from torchmil.extraction import Batch, Extractor, TileExtractor
from torchmil.inputs import Inputs, as_inputs
from torchmil.inputs.exemplars import Exemplar, find_exemplars
from torchmil.inputs.slides import common_origin, extractor_origin
from torchmil.inputs.stores import open_store, training_arguments
from torchmil.io.atomic import PathLike
from torchmil.learners.core.base import Learner
from torchmil.learners.ensemble import Ensemble
from torchmil.localization.region_model import fit_region_model
from torchmil.persistence import Model, read_model, write_model
from torchmil.runtime import Device, resolve_device
from torchmil.runtime.progress import Progress, progress_bar
from torchmil.slides.tiling import Tiling


class Annotator(Answering, BaseEstimator):
    """Learns to annotate images from image-level terms, and shows which region earned each.

    ``images`` is a sequence or a Dataset of paths, PIL images, ``(H, W, C)`` arrays or ``(C, H, W)``
    tensors, of any sizes, and is streamed. It may also be `Bags`, or the path of a folder of images,
    feature files or extracted bags. Results are NumPy arrays on every device.

    Args:
        segmenter: by default ``NCut(16, affinity="features")``.
        features: a `RegionFeatures`, or anything that one takes.
        learner: by default ``Ensemble()``. ``fit`` works on a clone.
        tiling: a `Tiling`, to take the inputs as whole slides, with tiles as the instances. Set on a model
            that was fitted on images, it applies that model across each slide.
        task: "terms" gives an image any number of terms, and "classes" exactly one. "auto" takes classes
            when there are two or more terms and every labelled image has exactly one.
        top_k: if given, every image gets this many terms, whatever the thresholds. Rare terms are favoured.
        size: images are worked on with their longer side at most this.
        batch_size: images per batch, by default to suit the device. It shrinks if memory runs out.
        device: "auto" takes a GPU if there is one.
        seed: for the default segmenter and learner.
        progress: whether to show progress bars; by default, only if stderr is a terminal.

    Attributes:
        terms_: the terms, in column order.
        task_: "terms" or "classes".
        thresholds_: the confidence that each term needs. Assign to it to trade precision for recall.
            Classes go by the highest confidence instead, until you assign to it.
        learner_: the fitted learner.
        extractor_: the module from images to bags and regions, or None after fitting on plain bags.
        origin_: the encoder and the scale of the tiles that it was fitted on, as far as they are known.
        region_model_: which regions are familiar and which term each shows, or None for plain bags.
        exemplars_: the training regions that an `EBMIL` chose as prototypes.
    """

    exemplars_: list[Exemplar]

    def __init__(
        self,
        segmenter: Any = None,
        features: Any = "classic",
        learner: Any = None,
        *,
        tiling: Tiling | None = None,
        task: str = "auto",
        top_k: int | None = None,
        size: int = 384,
        batch_size: int | None = None,
        device: Device = "auto",
        seed: int = 0,
        progress: Progress = None,
    ) -> None:
        self.segmenter, self.features, self.learner, self.size = segmenter, features, learner, size
        self.batch_size, self.device, self.seed, self.progress = batch_size, device, seed, progress
        self.task, self.top_k, self.tiling = task, top_k, tiling

    def fit(
        self, images: Any, terms: Any, *, groups: Any = None, on_error: OnError | None = None, **training: Any
    ) -> Self:
        """Learn from one list of terms per image, or from `Labels`, a table's path or a dict by image name.

        Those three are matched to files by name. Images in memory have no names, and go by position.

        Args:
            groups: one name per entry of ``terms``, such as a patient; inner folds never split a group.
            on_error: called with the position and the error of each unreadable image, which is then
                left out. Without it, the error is raised.
            training: ``validation``, ``patience``, ``callback``, ``checkpoint`` and ``distributed``, for the
                learner's ``fit``. Here ``validation`` is a pair ``(images, terms)``, or a share.
        """
        inputs = as_inputs(images)
        labelled = inputs.pair(terms, groups)
        if not labelled.labels.terms:
            raise InputError("no image has any term, so there is nothing to learn")
        device = resolve_device(self.device)
        task = choose_task(self.task, labelled.labels.matrix, labelled.labels.images).name
        check_count("top_k", self.top_k, optional=True)
        learner = Ensemble(seed=self.seed) if self.learner is None else clone(self.learner, safe=False)
        if isinstance(learner, type) or not hasattr(learner, "predict_proba"):
            raise InputError(f"learner must be a learner such as GPMIL(), got {self.learner!r}")
        extractor = new_extractor(self, inputs)
        options = training_arguments(learner, training, extractor, labelled.labels.terms, self.progress)
        batch = open_store(inputs, extractor, labelled.positions, on_error, self.progress)
        _, labels, groups = labelled.only(batch.positions)
        options |= {} if groups is None else {"groups": groups}
        if isinstance(learner, Learner):
            learner.device = learner.device or str(device)
            if "task" in inspect.signature(learner.fit).parameters:
                options["task"] = task
            options["terms"] = labels.terms
        learner.fit(
            batch.bags if isinstance(learner, Learner) else batch.in_memory(), labels.matrix, **options
        )
        exemplars = find_exemplars(learner, inputs, batch.positions, extractor)
        origin = extractor_origin(extractor) or common_origin(
            [inputs.origin(i) for i in batch.positions], [inputs.names[i] for i in batch.positions]
        )
        regions = fit_region_model(learner, batch.bags, labels.matrix, groups, extractor, self.seed)
        return self._keep(
            Model(learner, labels.terms, extractor, exemplars, task=task, origin=origin, region_model=regions)
        )

    @classmethod
    def from_model(cls, model: Model) -> Self:
        """A fitted Annotator from its parts."""
        stages: Any = model.extractor and {
            name: getattr(model.extractor, name, None) for name in ("segmenter", "features", "size", "tiling")
        }
        return cls._keep(
            cls(
                **stages or {},
                learner=clone(model.learner, safe=False),
                seed=model.seed,
                task=model.task,
                top_k=model.top_k,
            ),
            model,
        )

    def _keep(self, model: Model) -> Self:
        self.learner_, self.terms_, self.task_ = model.learner, list(model.terms), model.task
        self._by_threshold, self.origin_ = model.by_threshold, model.origin
        self.region_model_ = model.region_model
        self.extractor_, self.exemplars_ = model.extractor, list(model.exemplars)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        renamed = {"_extractor": "extractor_", "_exemplars": "exemplars_"}  # since the first release
        super().__setstate__(
            vars(Annotator()) | {renamed.get(name, name): value for name, value in state.items()}
        )

    def _prepare(self) -> None:
        if isinstance(self.extractor_, TileExtractor):
            self.extractor_.expect(self.tiling, self.progress)

    def _sweeps(self, inputs: Inputs) -> bool:
        """Whether a model of images is to go across slides."""
        return self.tiling is not None and inputs.has_pixels and type(self.extractor_) is Extractor

    def _batches(self, inputs: Inputs, positions: Sequence[int], on_error: OnError | None) -> Iterator[Batch]:
        self._prepare()
        with progress_bar(len(positions), "annotating", self.progress) as bar:
            for batch in inputs.batches(self.extractor_, positions, on_error):
                yield batch
                bar.update(len(batch.positions))

    def predict_proba(self, images: Any) -> np.ndarray:
        """``(images, terms)`` confidences."""
        self._check_fitted()
        inputs, parts = as_inputs(images), [np.zeros((0, len(self.terms_)))]
        if self._sweeps(inputs):
            return np.array([list(each.scores.values()) for each in self.iter_annotate(inputs)], np.float32)
        for batch in self._batches(inputs, range(len(inputs)), None):
            self._check_width(inputs, batch)
            parts.append(self._confidences(self.learner_.predict_proba(batch.bags), batch.bags)[0])
        return np.concatenate(parts).astype(np.float32)

    def predict(self, images: Any) -> np.ndarray:
        """``(images, terms)`` of 0 and 1, as `decide` chooses."""
        return self.decide(self.predict_proba(images)).astype(np.int64)

    def predict_sets(self, images: Any, coverage: float = 0.9) -> list[list[str]]:
        """One list of terms per image, most confident first, by conformal prediction.

        For classes, a list holds the true one with probability ``coverage``. For terms, it holds that
        share of the true ones on average. This assumes that new images are drawn like the training images.
        """
        self.sets_from(np.zeros((0, len(self.thresholds_))), coverage)  # fail before the long work
        return self.sets_from(self.predict_proba(images), coverage)

    def score(self, images: Any, terms: Any) -> float:
        """Accuracy for classes, and otherwise mean average precision. ``terms`` is as in `fit`."""
        inputs = as_inputs(images)
        positions, labels, _ = inputs.pair(terms)
        found = [list(result.scores.values()) for _, result in self.enumerate_annotations(inputs, positions)]
        return TASKS[self.task_]().score(labels.matrix_for(self.terms_), np.array(found))

    def annotate(self, images: Any, *, on_error: OnError | None = None) -> list[Annotation]:
        """One `Annotation` per image. ``on_error`` is as in `fit`."""
        return list(self.iter_annotate(images, on_error=on_error))

    def iter_annotate(self, images: Any, *, on_error: OnError | None = None) -> Iterator[Annotation]:
        """The same as `annotate`, one at a time and in flat memory."""
        return (result for _, result in self.enumerate_annotations(images, on_error=on_error))

    def enumerate_annotations(
        self, images: Any, positions: Sequence[int] | None = None, *, on_error: OnError | None = None
    ) -> Iterator[tuple[int, Annotation]]:
        """As `iter_annotate`, with each image's position, and for only the rising ``positions`` if given."""
        self._check_fitted()
        inputs = as_inputs(images)
        positions = range(len(inputs)) if positions is None else positions
        if self._sweeps(inputs):
            return sweep(self, inputs, positions, on_error)
        return self._annotated(inputs, self._batches(inputs, positions, on_error))

    def annotate_blocks(
        self, inputs: Inputs, blocks: Sequence[Sequence[int]], on_error: OnError | None
    ) -> Iterator[Iterator[tuple[int, Annotation]]]:
        """`enumerate_annotations` for each block of positions. None depends on the other blocks."""
        self._prepare()
        if self._sweeps(inputs):
            return (sweep(self, inputs, block, on_error) for block in blocks)
        return (self._annotated(inputs, each) for each in inputs.blocks(self.extractor_, blocks, on_error))

    def _annotated(self, inputs: Inputs, batches: Iterable[Batch]) -> Iterator[tuple[int, Annotation]]:
        for batch in batches:
            yield from zip(batch.positions, self.annotate_batch(inputs, batch))

    def to(self, device: Device) -> Self:
        """Move to another device."""
        resolved = resolve_device(device)
        self.device = device
        if hasattr(self, "learner_"):
            if hasattr(self.learner_, "to"):
                self.learner_.to(resolved)
            if self.region_model_ is not None:
                self.region_model_.to(resolved)
            if self.extractor_ is not None:
                self.extractor_.place(resolved, self.batch_size)
        return self

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, atomically, with all that ``torchmil.load`` needs to annotate."""
        self._check_fitted()
        write_model(
            path,
            Model(
                self.learner_,
                self.terms_,
                self.extractor_,
                self.exemplars_,
                self.seed,
                self.task_,
                self.top_k,
                self._by_threshold,
                self.origin_,
                self.region_model_,
            ),
        )

    def _repr_mimebundle_(self, **kwargs: Any) -> dict[str, str]:
        """In a notebook, a fitted Annotator shows its stages and its terms."""
        if not hasattr(self, "learner_"):
            return dict(super()._repr_mimebundle_(**kwargs))
        rows = {"learner": repr(self.learner_)}
        if self.extractor_ is not None:
            features = getattr(self.extractor_.features, "names", [type(self.extractor_.features).__name__])
            cut = self.extractor_.segmenter or self.tiling
            rows = {"regions": repr(cut), "features": ", ".join(features), **rows}
        rows["terms (threshold)"] = ", ".join(
            f"{t} ({cut:.2f})" for t, cut in zip(self.terms_, self.thresholds_)
        )
        cell = '<tr><th style="text-align:left">{}</th><td style="text-align:left">{}</td></tr>'
        body = "".join(cell.format(name, html.escape(text)) for name, text in rows.items())
        table = (
            f'<table class="tex2jax_ignore mathjax_ignore"><caption>Fitted Annotator</caption>{body}</table>'
        )
        return {"text/plain": repr(self), "text/html": table}


def load(
    path: PathLike,
    device: Device = "auto",
    *,
    segmenter: Any = None,
    features: Any = None,
    learner: Any = None,
) -> Any:
    """The `Annotator` or the learner that ``save`` wrote. Nothing is unpickled or downloaded.

    Args:
        path: the model file.
        device: where to put the model. "auto" takes a GPU if there is one.
        segmenter, features, learner: a file cannot hold code, so pass again any stage of your own that
            the model was made with. A copy of it gets the saved weights.
    """
    resolved = resolve_device(device)
    found = read_model(path, segmenter, features, learner)
    return (Annotator.from_model(found) if isinstance(found, Model) else found).to(resolved)
