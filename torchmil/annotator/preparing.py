"""Get some inputs, and their labels, ready for a fitted model."""

import copy
import os
import warnings
from dataclasses import replace

from numpy.typing import ArrayLike

from torchmil.annotator.covariates import (
    CovariatesLike,
    by_position,
    labels_with_covariates,
    prediction_covariates,
)
from torchmil.annotator.model import Model
from torchmil.annotator.predicting import Predictor
from torchmil.annotator.sweeping import Sweep, lesion_column
from torchmil.core.errors import InputError, check_count, listing
from torchmil.extraction.extractor import Extractor
from torchmil.inputs.base import Inputs, Labelled, LabelsLike, as_labels
from torchmil.inputs.opening import InputsLike, as_inputs
from torchmil.io.labels import Labels, read_labels
from torchmil.io.slides.tiling import Tiling
from torchmil.io.tables import header_key


def prepare(
    model: Model, images: InputsLike, covariates: CovariatesLike | None = None
) -> tuple[Inputs, Predictor]:
    """The images as `Inputs` that are ready to be read, and the predictor for their bags."""
    model.check_fitted()
    model = _with_bits(model)
    lesion_column(model.lesion, model.task_, model.terms_)
    tiling = slide_tiling(model.extractor_, model.tiling)
    inputs = as_inputs(images).tiled(tiling)
    fitted_on_images = model.extractor_ is not None and model.extractor_.tiling is None
    if fitted_on_images and tiling is not None and inputs.has_pixels:
        sweep = Sweep(model, tiling)
        return inputs.through(sweep, model.progress), sweep
    if model.vote_ is not None and not inputs.has_pictures():
        warnings.warn(
            f"{inputs.where}: these bags come without their images, so the model's map cannot vote, and the "
            "answers are the learner's alone; give the images for better ones",
            stacklevel=2,
        )
        model = model.without_vote()
    known = prediction_covariates(covariates, model.covariates_, model.learner_.n_covariates, inputs)
    return inputs.through(model.extractor_, model.progress), Predictor(model, known)


def _with_bits(model: Model) -> Model:
    """A copy whose extractor goes by the model's ``bits``, if those are set."""
    check_count("bits", model.bits, optional=True)
    if model.bits is None or model.extractor_ is None:
        return model
    extractor = copy.copy(model.extractor_)
    extractor.scale = extractor.scale.told(model.bits)
    told = copy.copy(model)
    told.extractor_ = extractor
    return told


def slide_tiling(extractor: Extractor | None, asked: Tiling | None) -> Tiling | None:
    """How slides are to be read: as a model of tiles has it, with what ``asked`` says of the files."""
    if extractor is None or extractor.tiling is None:
        return asked
    fitted = extractor.tiling
    asked = asked or Tiling(**fitted.settings())
    # Keeping more of a slide changes no tile's features.
    kept = replace(
        fitted,
        keep_ink=fitted.keep_ink or asked.keep_ink,
        min_tissue=min(fitted.min_tissue, asked.min_tissue),
    )
    kept = kept.for_files_of(asked)
    for key, value in replace(asked, stain=asked.stain or fitted.stain).settings().items():
        if value != kept.settings()[key]:
            raise InputError(
                f"the model was fitted with {key}={kept.settings()[key]}, so it cannot take tiles with "
                f"{key}={value}; leave that option out"
            )
    return kept


def prepare_labelled(
    model: Model,
    images: InputsLike,
    terms: LabelsLike,
    groups: ArrayLike | None = None,
    covariates: CovariatesLike | None = None,
) -> tuple[Inputs, Predictor, Labelled]:
    """As `prepare`, for the images that have labels. Named covariates are by default the labels' columns."""
    model.check_fitted()
    labels = read_like(model, terms)
    inputs = as_inputs(images)
    labelled = inputs.pair(
        labels_with_covariates(labels, covariates, model.covariates_, model.learner_.n_covariates),
        groups,
    )
    return (*prepare(model, inputs, by_position(labelled, len(inputs))), labelled)


def read_like(model: Model, terms: LabelsLike) -> Labels:
    """Labels for a fitted model. A table is read as its training table was."""
    if isinstance(terms, str | os.PathLike):
        terms = read_labels(terms, **model.reading_of_tables)
    labels = as_labels(terms, model.task_, model.reading_of_tables.get("grades"))
    _check_column(model, labels)
    return labels


def _check_column(model: Model, labels: Labels) -> None:
    """Refuse labels that were guessed from one column, while their table has the one that was learned."""
    learned = set(map(header_key, model.label_columns_))
    if learned and not labels.read_with and learned <= set(map(header_key, labels.columns)):
        raise InputError(
            f"{labels.path}: the model learned the column {listing(model.label_columns_)}, but these labels "
            f"are from {listing(labels.label_columns)}; say which with `columns`"
        )
