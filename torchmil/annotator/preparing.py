"""Get some inputs ready for a fitted model."""

import warnings
from dataclasses import replace
from typing import Any

from torchmil.annotator.covariates import prediction_covariates
from torchmil.annotator.lesions import lesion_column
from torchmil.annotator.model import Model
from torchmil.annotator.predicting import Predictor
from torchmil.annotator.sweeping import Sweep
from torchmil.errors import InputError
from torchmil.runtime.progress import Progress
from torchmil.slides.tiling import Tiling
from torchmil.sources import Inputs, as_inputs


def prepare_for(
    model: Model, images: Any, covariates: Any, asked: Tiling | None, progress: Progress
) -> tuple[Inputs, Predictor]:
    """The images as `Inputs` that are ready to be read, and the predictor for its bags."""
    lesion_column(model.lesion, model.task_, model.terms_)
    tiling = slide_tiling(model.extractor_, asked)
    inputs = as_inputs(images).tiled(tiling)
    fitted_on_images = model.extractor_ is not None and model.extractor_.tiling is None
    if fitted_on_images and tiling is not None and inputs.has_pixels:
        sweep = Sweep(model, tiling)
        return inputs.through(sweep, progress), sweep
    if model.vote_ is not None and not inputs.has_pictures():
        warnings.warn(
            f"{inputs.where}: these bags come without their images, so the model's map cannot vote, and the "
            "answers are the learner's alone; give the images for better ones",
            stacklevel=2,
        )
        model = model.without_vote()
    known = prediction_covariates(covariates, model.covariates_, model.learner_.n_covariates, inputs)
    return inputs.through(model.extractor_, progress), Predictor(model, known)


def slide_tiling(extractor: Any, asked: Tiling | None) -> Tiling | None:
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
