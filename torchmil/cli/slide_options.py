"""The options for whole slides."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import Option

from torchmil.errors import InputError, check_positive

if TYPE_CHECKING:
    from torchmil.annotator import Annotator
    from torchmil.inputs import Inputs
    from torchmil.slides.tiling import Tiling

Mpp = Annotated[
    float | None,
    Option(help="Work on slides tile by tile, at this many microns per pixel; 0.5 is about 20x."),
]
Tile = Annotated[int | None, Option(min=16, help="The side of a tile, in pixels. [default: 224]")]
SlideMpp = Annotated[
    float | None, Option(help="The slides' own microns per pixel, if their files lack it or get it wrong.")
]
Overlap = Annotated[
    float | None,
    Option(min=0, max=0.9, help="How far tiles overlap. [default: 0; 0.5 for a model fitted on images]"),
]
Stain = Annotated[bool, Option("--stain", help="Normalise each slide's haematoxylin and eosin.")]
KeepInk = Annotated[bool, Option("--keep-ink", help="Keep what looks like pen, for a blue or green stain.")]
SlideFolder = Annotated[
    Path | None, Option(metavar="DIR", help="The slides that feature files came from, to draw the maps on.")
]


class SlideOptions(NamedTuple):
    """None and False are options that were not given."""

    mpp: float | None = None
    tile: int | None = None
    slide_mpp: float | None = None
    overlap: float | None = None
    stain: bool = False
    keep_ink: bool = False

    def _given(self) -> dict[str, object]:
        check_positive("--mpp", self.mpp, optional=True)
        check_positive("--slide-mpp", self.slide_mpp, optional=True)
        return {
            name: value for name, value in self._asdict().items() if not (value is None or value is False)
        }

    def tiling(self, inputs: "Inputs", fitted: "Tiling | None" = None) -> "Tiling | None":
        """The tiling that these options ask for, over that of a model."""
        from dataclasses import replace

        from torchmil.slides.tiling import Tiling

        if not (given := self._given()):
            return fitted
        flag = f"--{next(iter(given)).replace('_', '-')}"
        if not inputs.has_pixels:
            raise InputError(f"{inputs.where}: already holds bags, so {flag} does not apply")
        if fitted is None and self.mpp is None:
            raise InputError(f"{flag} needs --mpp, the scale to cut tiles at, such as --mpp 0.5")
        changes = {"size" if name == "tile" else name: value for name, value in given.items()}
        return replace(fitted or Tiling(), **changes)  # type: ignore[arg-type]

    def apply(self, annotator: "Annotator", inputs: "Inputs", slide_folder: Path | None = None) -> None:
        """Tell a fitted model, or the feature files, about the slides."""
        from torchmil.inputs.bags import FeatureFiles

        options = self
        if isinstance(inputs, FeatureFiles):
            inputs.locate(slide_folder, self.slide_mpp)
            options = self._replace(slide_mpp=None)
        elif slide_folder is not None:
            raise InputError("--slide-folder is for feature files, to say where their slides are")
        annotator.set_params(tiling=options.tiling(inputs, annotator.tiling))
