"""``torchmil fit-masks``."""

from pathlib import Path
from typing import Annotated

from torchmil.cli.options import Device, InputOptions, MaskSteps, MaskValues, ModelFile, Outlines, file_option
from torchmil.cli.printing import plain


def fit_masks(
    model: ModelFile,
    options: InputOptions,
    out: Annotated[Path, file_option("The new model file.")],
    masks: Outlines = None,
    mask_values: MaskValues = None,
    mask_steps: MaskSteps = None,
    device: Device = "auto",
) -> None:
    """Learn a model's masks again from its training inputs and some outlines. Its confidences stay."""
    from torchmil.cli.opening import load_model, set_up
    from torchmil.cli.outputs import Failures, check_outputs
    from torchmil.cli.tables import open_labelled
    from torchmil.io.model_files import check_private_file

    check_outputs([], masks, mask_values, *options.paths, model=out)
    check_private_file(out)
    annotator = load_model(model).set_params(mask_steps=mask_steps)
    inputs, labels = open_labelled(options, annotator.task_, annotator.reading_of_tables)
    set_up(annotator, inputs, options, device)
    failures = Failures()
    annotator.fit_masks(inputs, labels, masks, mask_values=mask_values, on_error=failures).save(out)
    print(plain(f"Learned the masks again; wrote {out}"))
    failures.finish()
