"""The Annotator, which is the public face of fitting, predicting and deciding."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, clone
from sklearn.utils import Tags
from torch import Tensor, nn

from torchmil.annotator import fitting
from torchmil.annotator.annotation import Annotation
from torchmil.annotator.covariates import (
    CovariatesLike,
    with_covariates,
)
from torchmil.annotator.exemplars import find_exemplars
from torchmil.annotator.familiarity import KnownPatients
from torchmil.annotator.mask_fitting import MaskFit
from torchmil.annotator.model import Model, read_model, write_model
from torchmil.annotator.module import model_as_module
from torchmil.annotator.predicting import Predictor, warn_of_unfamiliar
from torchmil.annotator.preparing import prepare, prepare_labelled, read_like, slide_tiling
from torchmil.annotator.sweeping import lesion_column
from torchmil.core.devices import Array, Device, resolve_device
from torchmil.core.errors import InputError, OnError, check_count, listing, reraise
from torchmil.core.origin import check_bags
from torchmil.core.progress import Progress
from torchmil.core.style import facts_table
from torchmil.core.types import Grade, Record
from torchmil.extraction.extractor import Cut
from torchmil.extraction.features.region_features import Features
from torchmil.extraction.segmentation.base import Segmenter
from torchmil.extraction.segmentation.ncut import default_cut
from torchmil.extraction.stages import Stages
from torchmil.functional import check_images
from torchmil.inputs.base import Inputs, LabelsLike, as_labels
from torchmil.inputs.opening import InputsLike, as_inputs
from torchmil.io.files import PathLike
from torchmil.io.slides.tiling import Tiling
from torchmil.learners.common.base import Learner
from torchmil.learners.ensemble import Ensemble
from torchmil.tasks.decoding import Decoder
from torchmil.tasks.measures import is_called


class Annotator(Model, BaseEstimator):
    """Learns to annotate images from image-level terms, and shows which region earned each.

    ``images`` is a sequence or a Dataset of paths, PIL images, ``(H, W, C)`` arrays or ``(C, H, W)``
    tensors, of any sizes, and is streamed. It may also be `Bags`; a folder, or a list of folders, of images,
    slides or feature files; extracted bags; or the patients that ``images.bag_by`` makes of any of these.
    Results are NumPy arrays on every device.

    An input that is blank, or unlike all the training inputs, gets no call: NaN in place of each number,
    -1 in place of the 0 and 1 of `predict`, and None in place of a set or a named grade.

    Args:
        segmenter: by default ``NCut(16, affinity="features")``.
        features: a `RegionFeatures`, or anything that one takes.
        learner: by default ``Ensemble()``. ``fit`` works on a clone.
        tiling: a `Tiling`, to take the inputs as whole slides, with tiles as the instances. Set on a model
            that was fitted on images, it applies that model across each slide.
        stain: whether to normalise the haematoxylin and eosin of each image, or with a tiling of each slide.
        task: "terms" gives an image any number of terms, and "classes" exactly one. "auto" takes classes
            when there are two or more terms and every labelled image has exactly one. The outcomes are
            "regression" for numbers, "ordinal" for grades, and "survival" for pairs of a time and an event.
        sensitivity: if given, each term's or class's threshold is the one that finds this share of its cases.
        top_k: if given, every image gets this many terms, whatever the thresholds. Rare terms are favoured.
        lesion: a class that a slide gets if one solid patch of it has that class, whatever the majority says.
            It applies when a model that was fitted on images goes across slides. By default the classes'
            names, such as "benign" and "malignant", settle it, and a slide for which they do not is refused.
        mask_steps: how long the head learns to draw the masks. By default it suits the data. With 0 there is
            no head, so masks follow the regions or tiles, and no map votes on the terms.
        size: images are worked on with their longer side at most this, by a backbone too. An image that is
            more oblong than 3 to 2 may be up to four times as long. Images need not have one shape.
        bits: how many bits are in use in 16-bit images that do not declare it, such as 12. By default,
            ``fit`` settles it from the training images.
        batch_size: images per batch, by default to suit the device. It shrinks if memory runs out.
        device: "auto" takes a GPU if there is one.
        seed: for the default segmenter and learner.
        progress: whether to show progress bars; by default, only if stderr is a terminal.

    Attributes:
        terms_: the terms, in column order. An outcome has one, which is its name.
        task_: the task that was fitted.
        covariates_: the named columns that it needs for each input, if there are any.
        thresholds_: the confidence that each term needs. Assign to it to trade precision for recall.
            Classes go by the highest confidence instead, until you assign to it.
        by_threshold_: whether you have assigned to ``thresholds_``.
        learner_: the fitted learner.
        extractor_: the module from images to bags and regions, or None after fitting on plain bags.
        origin_: how its training bags were made, as far as that is known: the encoder, the scale and so on.
        known_instances_: what tells an unfamiliar input, or None if there were too few bags for that.
        mask_model_: what draws the masks, or None for bags without coordinates.
        vote_: the map's vote on the terms, or None if it had nothing to add to the default learner.
        exemplars_: the training regions that an `EBMIL` chose as prototypes.
        patients_: hashes of the training patients' ids, by which ``evaluate`` warns of a leak; or None.
            They are saved beside the model file, and not in it.
    """

    def __init__(
        self,
        segmenter: Cut | None = None,
        features: Features = "classic",
        learner: Learner | None = None,
        *,
        tiling: Tiling | None = None,
        stain: bool = False,
        task: str = "auto",
        top_k: int | None = None,
        sensitivity: float | None = None,
        lesion: str | None = None,
        mask_steps: int | None = None,
        size: int = 384,
        bits: int | None = None,
        batch_size: int | None = None,
        device: Device = "auto",
        seed: int = 0,
        progress: Progress = None,
    ) -> None:
        self.segmenter = segmenter
        self.features = features
        self.learner = learner
        self.size = size
        self.bits = bits
        self.batch_size = batch_size
        self.device = device
        self.seed = seed
        self.progress = progress
        self.task = task
        self.top_k = top_k
        self.sensitivity = sensitivity
        self.tiling = tiling
        self.stain = stain
        self.lesion = lesion
        self.mask_steps = mask_steps

    def fit(
        self,
        images: InputsLike,
        terms: LabelsLike,
        *,
        groups: ArrayLike | None = None,
        masks: PathLike | None = None,
        mask_values: PathLike | None = None,
        on_error: OnError | None = None,
        covariates: CovariatesLike | None = None,
        grades: Sequence[Grade] | None = None,
        sample_weight: ArrayLike | None = None,
        **training: Any,
    ) -> Self:
        """Learn from one list of terms per image, or from `Labels`, a table's path or a dict by image name.

        Those three are matched to files by name. Images in memory have no names, and go by position.
        ``terms`` may also be a matrix of 1, 0 and NaN, as scikit-learn's scorers need it.
        For an outcome, ``terms`` has each image's number, grade, or time and event, with NaN for unknown.

        Args:
            groups: one name per entry of ``terms``, such as a hospital. Inner folds never split a group, nor
                a patient that the table names.
            masks: a folder with outlines for any few of the inputs, named like them: PNG, QuPath GeoJSON or
                ASAP XML. What they leave unmarked is unknown, so scribbles will do.
            mask_values: a table of ``value,term`` for the values of PNG masks, or for outlines' classes.
            on_error: called with the position and the error of each unreadable image, which is then
                left out. Without it, the error is raised.
            covariates: what is known beside the image, such as age and stage: the headers of some of the
                table's columns; or, with a row per entry of ``terms``, a matrix or a dict of columns.
                Predictions then take the matrix or the dict too, or a table that lists the images.
            grades: those of an ordinal outcome from the lowest to the highest, if that is not evident.
            sample_weight: how much each entry of ``terms`` counts, for a learner that takes weights.
            training: ``validation``, ``patience``, ``callback``, ``checkpoint`` and ``distributed``, for the
                learner's ``fit``. Here ``validation`` is a pair ``(images, terms)``, or a share.
        """
        inputs = as_inputs(images).tiled(self.tiling)
        labels, columns = with_covariates(as_labels(terms, self.task, grades), covariates)
        labelled = inputs.pair(labels, groups)
        if (self.tiling or self.stain) and not inputs.has_pixels and inputs.extractor is None:
            warnings.warn(
                f"{inputs.where}: already holds bags, so tiling and stain have no effect", stacklevel=2
            )
        task = fitting.task_for(self.task, labelled.labels)
        check_count("top_k", self.top_k, optional=True)
        lesion_column(self.lesion, task.name, labelled.labels.terms)
        learner = fitting.new_learner(self.learner, self.seed, resolve_device(self.device))
        learner.check_task(task)
        weight_of = fitting.weights_by_image(learner, labels, sample_weight)
        fitting.check_training(learner, training)
        stages = Stages(**{name: getattr(self, name) for name in Stages._fields})
        extractor = inputs.new_extractor(stages, labelled.positions)
        inputs = inputs.through(extractor, self.progress)
        mask_fit = MaskFit(inputs, labelled, masks, mask_values, self.mask_steps, self.seed)
        patients = KnownPatients.of(labelled)
        origin = inputs.common_origin(labelled.positions)
        if isinstance(training.get("validation"), tuple | list):
            held_out, truth = training["validation"]
            held_out = as_inputs(held_out).tiled(slide_tiling(extractor, self.tiling))
            held_out = held_out.through(extractor, self.progress)
            held = held_out.pair(as_labels(truth, labels.task or self.task, labels.grades or None))
            check_bags("the validation set", held_out.common_origin(held.positions), origin)
            training["validation"] = fitting.gather_validation(held_out, held, labelled.labels, patients)
        positions, bags = inputs.gather(labelled.positions, on_error or reraise, mask_fit.sample)
        _, labels, groups = labelled.only(positions)
        if weight_of:
            training["sample_weight"] = [weight_of[image] for image in labels.images]
        model = fitting.fit_model(learner, bags, labels, groups, task, self.seed, extractor, **training)
        mask_fit.fit(model, positions, votes=fitting.takes_vote(learner, labels, sample_weight))
        model.exemplars_ = find_exemplars(learner, inputs, positions)
        model.origin_ = origin
        model.patients_ = patients
        model.covariates_ = columns
        return self._adopt(model)

    def fit_masks(
        self,
        images: InputsLike,
        terms: LabelsLike,
        masks: PathLike | None = None,
        *,
        mask_values: PathLike | None = None,
        on_error: OnError | None = None,
    ) -> Self:
        """Learn the maps again, as after correcting some outlines. Every confidence stays as it was.

        The arguments are as in `fit`, and ``images`` should be the training images.
        """
        self.kind.require_terms("a mask")
        extractor = self.extractor_
        tiling = slide_tiling(extractor, self.tiling) if extractor and extractor.tiling else None
        inputs = as_inputs(images).tiled(tiling).through(extractor, self.progress)
        labelled = inputs.pair(fitting.in_terms_of(self, read_like(self, terms)))
        if not inputs.has_places():
            raise InputError(f"{inputs.where}: masks need instances that have places")
        check_bags(inputs.where, inputs.common_origin(labelled.positions), self.origin_ or {})
        mask_fit = MaskFit(inputs, labelled, masks, mask_values, self.mask_steps, self.seed)
        positions = inputs.gather(labelled.positions, on_error or reraise, mask_fit.sample).positions
        mask_fit.fit(self, positions)
        return self

    @classmethod
    def from_model(cls, model: Model) -> Self:
        """A fitted Annotator from its parts."""
        names = () if model.extractor_ is None else ("segmenter", "features", "size", "tiling", "stain")
        stages = {name: getattr(model.extractor_, name) for name in names}
        settings = {name: getattr(model, name) for name in ("seed", "top_k", "sensitivity", "lesion")}
        annotator = cls(**stages, **settings, learner=clone(model.learner_), task=model.task_)
        return cls._adopt(annotator, model)

    def _adopt(self, model: Model) -> Self:
        """Take all the fitted attributes at once, so that a fit that fails leaves an earlier one whole."""
        for name in Model.__annotations__:
            if name.endswith("_"):
                setattr(self, name, getattr(model, name))
        return self

    def predict_values(self, images: InputsLike, *, covariates: CovariatesLike | None = None) -> np.ndarray:
        """`predict_proba` for terms and classes. For an outcome, ``(images, 1)`` numbers or scores."""
        inputs, predictor = prepare(self, images, covariates)
        return self._confidences(inputs, predictor, range(len(inputs)))

    def _confidences(self, inputs: Inputs, predictor: Predictor, positions: Sequence[int]) -> np.ndarray:
        parts = [np.zeros((0, len(self.terms_)), dtype=np.float32)]
        for batch in inputs.stream(positions, reraise, "annotating"):
            predictor.check(inputs, batch)
            parts.append(predictor.confidences_of(batch))
        confidences = np.concatenate(parts)
        no_call = compress(positions, ~is_called(confidences))
        warn_of_unfamiliar([inputs.names[position] for position in no_call], len(positions))
        return confidences

    def _decode(
        self,
        images: InputsLike,
        covariates: CovariatesLike | None,
        decode: Callable[[Decoder, Tensor], Array],
        *,
        calibrated: bool = True,
    ) -> np.ndarray:
        """An outcome's answers. They are tried on no input first, so that an error comes at once."""
        inputs, predictor = prepare(self, images, covariates)
        decode(self.learner_.decoder(), torch.zeros(0, 1, device="cpu", dtype=torch.float32))
        if calibrated:
            predictor.require_calibration()
        values = self._confidences(inputs, predictor, range(len(inputs)))
        found = decode(self.learner_.decoder(), torch.from_numpy(values))
        return found.cpu().numpy() if isinstance(found, Tensor) else found

    def predict_proba(self, images: InputsLike, *, covariates: CovariatesLike | None = None) -> np.ndarray:
        """``(images, terms)`` confidences, or for an ordinal outcome ``(images, grades)``."""
        if self.kind.is_outcome:
            return self._decode(images, covariates, lambda decoder, values: decoder.probabilities(values))
        return self.predict_values(images, covariates=covariates)

    def predict(self, images: InputsLike, *, covariates: CovariatesLike | None = None) -> np.ndarray:
        """``(images, terms)`` of 0 and 1, as `decide` chooses; or each image's number, grade or risk."""
        if self.kind.is_outcome:
            return self._decode(
                images, covariates, lambda decoder, values: decoder.answers(values), calibrated=False
            )
        inputs, predictor = prepare(self, images, covariates)
        confidences = self._confidences(inputs, predictor, range(len(inputs)))
        return np.where(np.isnan(confidences), np.int64(-1), predictor.model.decide(confidences))

    def predict_maps(self, images: Tensor, terms: LabelsLike | None = None) -> Tensor:
        """``(B, terms, H, W)`` probabilities for a ``(B, 3, H, W)`` tensor, on that tensor's device.

        A term that an image does not have is zero throughout.

        Args:
            images: uint8, or floats in 0..1.
            terms: the images' known terms, for making pseudo-masks: a list of terms for each, or a
                ``(B, terms)`` matrix. By default the predicted terms count, and an image with no call is NaN.
        """
        check_images(images)
        known = None if terms is None else fitting.known_terms(self.terms_, terms, len(images))
        maps = torch.zeros(
            len(images), len(self.terms_), *images.shape[2:], device="cpu", dtype=torch.float32
        )
        for i, result in enumerate(self.iter_annotate(list(images))):
            if result.unfamiliar and known is None:
                maps[i] = torch.nan
            found = (result if known is None else result.with_terms(known[i])).localizer
            for column in found.called:
                maps[i, column] = torch.from_numpy(found.term_map(column, *found.picture_shape))
        return maps.to(images.device)

    def to_module(self) -> nn.Module:
        """A plain module from ``(B, 3, H, W)`` floats in 0..1, or uint8, to ``(confidences, maps)``.

        They are as `predict_proba` and `predict_maps` give them; for numbers and survival, the first are
        those of `predict_values`. The module holds a copy of the model, and passes ``torch.export`` and
        ``torch.compile``. After ``requires_grad_()``, gradients reach its networks and its heads.

        For a model of slides, it takes one slide's tiles, and gives the slide's confidences and their scores.
        """
        return model_as_module(self)

    def predict_interval(
        self, images: InputsLike, coverage: float = 0.9, *, covariates: CovariatesLike | None = None
    ) -> np.ndarray:
        """``(images, 2)``: the lowest and the highest number or grade, with the truth between that often."""
        return self._decode(images, covariates, lambda decoder, values: decoder.intervals(values, coverage))

    def predict_survival(
        self, images: InputsLike, times: ArrayLike, *, covariates: CovariatesLike | None = None
    ) -> np.ndarray:
        """``(images, len(times))``: the probability of no event by each time; NaN past the follow-up."""
        return self._decode(images, covariates, lambda decoder, values: decoder.survival(values, times))

    def predict_sets(
        self, images: InputsLike, coverage: float = 0.9, *, covariates: CovariatesLike | None = None
    ) -> list[list[str] | None]:
        """One list of terms per image, most confident first, by conformal prediction.

        For classes, a list holds the true one with probability ``coverage``. For terms, it holds that
        share of the true ones on average. This assumes that new images are drawn like the training images.
        """
        self.sets_from([], coverage)
        inputs, predictor = prepare(self, images, covariates)
        predictor.ask_for(coverage)
        return predictor.model.sets_from(self._confidences(inputs, predictor, range(len(inputs))), coverage)

    def score(
        self, images: InputsLike, terms: LabelsLike, *, covariates: CovariatesLike | None = None
    ) -> float:
        """As a learner's ``score``, such as the accuracy or the C-index. The arguments are as in `fit`."""
        inputs, predictor, labelled = prepare_labelled(self, images, terms, None, covariates)
        confidences = self._confidences(inputs, predictor, labelled.positions)
        task = predictor.task
        found = self.learner_.decoder().chosen(confidences)
        return task.score(task.truth(labelled.labels, self.terms_), found)

    def annotate(
        self, images: InputsLike, *, on_error: OnError | None = None, covariates: CovariatesLike | None = None
    ) -> list[Annotation]:
        """One `Annotation` per image. ``on_error`` is as in `fit`."""
        return list(self.iter_annotate(images, on_error=on_error, covariates=covariates))

    def iter_annotate(
        self, images: InputsLike, *, on_error: OnError | None = None, covariates: CovariatesLike | None = None
    ) -> Iterator[Annotation]:
        """The same as `annotate`, one at a time and in flat memory."""
        numbered = self.enumerate_annotations(images, on_error=on_error, covariates=covariates)
        return (result for _, result in numbered)

    def enumerate_annotations(
        self,
        images: InputsLike,
        positions: Sequence[int] | None = None,
        *,
        on_error: OnError | None = None,
        covariates: CovariatesLike | None = None,
    ) -> Iterator[tuple[int, Annotation]]:
        """As `iter_annotate`, with each image's position, and for only the rising ``positions`` if given."""
        inputs, predictor = prepare(self, images, covariates)
        predictor.ask_for(None)
        positions = range(len(inputs)) if positions is None else positions
        return predictor.annotate(inputs, inputs.stream(positions, on_error or reraise, "annotating"))

    def annotate_blocks(
        self, inputs: InputsLike, blocks: Sequence[Sequence[int]], on_error: OnError | None
    ) -> Iterator[Iterator[tuple[int, Annotation]]]:
        """`enumerate_annotations` for each block of positions. None depends on the other blocks."""
        inputs, predictor = prepare(self, inputs)
        return (predictor.annotate(inputs, each) for each in inputs.read_blocks(blocks, on_error or reraise))

    def to(self, device: Device) -> Self:
        """Move to another device."""
        resolved = resolve_device(device)
        self.device = device
        if hasattr(self, "learner_"):
            for module in self.weighted_parts.values():
                module.to(resolved)
            if self.extractor_ is not None:
                self.extractor_.place(resolved, self.batch_size)
        return self

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, atomically, with all that ``torchmil.load`` needs to annotate.

        That file can be shared. Beside it goes ``NAME.private``, which recognises the training inputs and
        patients for ``evaluate`` and ``suggest``, and should stay with the data.
        """
        write_model(path, self)

    # What scikit-learn's tools need.

    def get_params(self, deep: bool = True) -> Record:
        params = super().get_params(deep)
        for name in ("segmenter", "tiling") if deep else ():
            settings: Record = getattr(params[name], "settings", dict)()
            params |= {f"{name}__{key}": value for key, value in settings.items()}
        return params

    def set_params(self, **params: Any) -> Self:
        """As in scikit-learn. A name such as ``segmenter__regions`` also reaches a default stage."""
        nested = defaultdict[str, Record](dict)
        for name in [name for name in params if "__" in name]:
            stage, _, setting = name.partition("__")
            nested[stage][setting] = params.pop(name)
        super().set_params(**params)
        for stage, changes in nested.items():
            super().set_params(**{stage: self._changed(stage, changes)})
        return self

    def _changed(self, name: str, changes: Record) -> object:
        stage = getattr(self, name, None)
        if stage is None:
            stage = {"segmenter": default_cut(self.seed), "learner": Ensemble(seed=self.seed)}.get(name)
        if isinstance(stage, Segmenter):
            return stage.with_settings(**changes)
        if isinstance(stage, Tiling):
            return replace(stage, **changes)
        if not isinstance(stage, BaseEstimator):
            raise InputError(f"{name} is {stage!r:.60}, which has no setting {listing(changes)}")
        return stage.set_params(**changes)

    @property
    def classes_(self) -> np.ndarray:
        """The classes' names. For terms, and for the columns of a matrix, it has 0 and 1 for each."""
        is_numbered = self.terms_ == list(map(str, range(len(self.terms_))))
        if self.kind.exclusive and not is_numbered:
            return np.array(self.terms_)
        return np.array(self.kind.grades) if self.kind.grades else np.tile([0, 1], (len(self.terms_), 1))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "learner_")

    def __sklearn_tags__(self) -> Tags:
        """Until it is fitted it is no classifier, whose lists of terms scikit-learn would try to stratify."""
        return (
            self.learner_.__sklearn_tags__() if self.__sklearn_is_fitted__() else super().__sklearn_tags__()
        )

    def _repr_mimebundle_(self, **kwargs: object) -> dict[str, str]:
        """In a notebook, a fitted Annotator shows its stages and its terms."""
        if not hasattr(self, "learner_"):
            return dict(super()._repr_mimebundle_(**kwargs))
        facts = self.learner_.facts()
        if self.extractor_ is not None:
            cut = self.extractor_.segmenter or self.tiling
            facts = {"regions": repr(cut), "features": ", ".join(self.extractor_.feature_names), **facts}
        if not self.kind.is_outcome:
            cuts = zip(self.terms_, self.thresholds_)
            facts["terms"] = ", ".join(f"{term} (threshold {cut:.2f})" for term, cut in cuts)
        if self.mask_model_ is not None:
            kind = (
                "findings on a background"
                if self.mask_model_.settings.background
                else "terms that share the image"
            )
            facts["masks"] = kind + "; the map votes on the terms" * (self.vote_ is not None)
        if self.covariates_:
            facts["covariates"] = ", ".join(each.name for each in self.covariates_)
        return {"text/plain": repr(self), "text/html": facts_table("Fitted Annotator", facts)}


def load(
    path: PathLike,
    device: Device = "auto",
    *,
    segmenter: nn.Module | None = None,
    features: Features | None = None,
    learner: Learner | None = None,
) -> Annotator | Learner:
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
