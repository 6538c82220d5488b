"""What the commands share: their stages, labels, models, outputs and failures."""

from pathlib import Path
from typing import Any, NamedTuple

import typer

from torchmil.annotator import Annotator, load
from torchmil.cli.printing import say
from torchmil.errors import InputError, check_choice
from torchmil.inputs import Inputs
from torchmil.io.atomic import check_writable
from torchmil.io.labels import Labels, read_labels
from torchmil.persistence import Model
from torchmil.runtime import Device
from torchmil.segmentation import SEGMENTERS


class Stages(NamedTuple):
    """The options that decide what bag an image becomes. None is an option that was not given."""

    features: str | None
    regions: int | None
    segmenter: str | None
    size: int | None
    seed: int

    def arguments(self, inputs: Inputs) -> dict[str, Any]:
        if not inputs.has_pixels:
            if given := [
                name for name, value in self._asdict().items() if value is not None and name != "seed"
            ]:
                raise InputError(f"{inputs.where}: already holds bags, so --{given[0]} does not apply")
            return {}
        check_choice("--segmenter", self.segmenter or "ncut", SEGMENTERS)
        settings = {"seed": self.seed} | ({"regions": self.regions} if self.regions else {})
        return {
            "segmenter": SEGMENTERS.build({"name": self.segmenter or "ncut", "settings": settings}),
            "features": self.features or "classic",
            "size": self.size or 384,
        }


class Failures:
    """Reports each unreadable input as it comes, and sets the exit status once the others are saved."""

    def __init__(self, quiet: bool = False) -> None:
        self.count, self.quiet = 0, quiet

    def __call__(self, position: int, error: InputError) -> None:
        self.count += 1
        if not self.quiet:
            say(f"error: {error}")

    def finish(self) -> None:
        if self.count and not self.quiet:
            say(f"Left out {self.count} that could not be read; see above")
            raise typer.Exit(2)


def check_outputs(outputs: list[Path | None], *used: Path | None) -> None:
    taken = {path.resolve() for path in used if path is not None}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise InputError(
                f"{path}: is also another input or output of this command, and would be replaced"
            )
        taken.add(path.resolve())
        check_writable(path)


def open_labels(path: Path | None, inputs: Inputs) -> Labels:
    labels = inputs.labels if path is None else read_labels(path)
    if labels is None:
        raise InputError(f"{inputs.where}: has no labels of its own; give --labels")
    return labels


def open_model(path: Path, batch_size: int | None, device: Device) -> Annotator:
    model = load(path, "cpu")
    if not isinstance(model, Annotator):  # a learner, saved on its own
        model = Annotator.from_model(Model(model, model.terms_))
    return model.set_params(batch_size=batch_size, progress=True).to(device)
