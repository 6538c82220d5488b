"""The arguments that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from torchmil.segmentation import SEGMENTERS

INPUTS = "A folder of images, extracted bags or feature files, or a bag file."
FEATURES = (
    "A source, classic, pool, timm:NAME, hf:NAME, torchvision:NAME or a model's folder; join several with +."
)

Images = Annotated[Path, Argument(metavar="IMAGES", help=INPUTS)]
Model = Annotated[Path, Argument(metavar="MODEL", help="A file that fit wrote.")]
LabelTable = Annotated[
    Path | None,
    Option(help="A table of images and terms, or a folder of class folders. A bag file has its own."),
]
Features = Annotated[str | None, Option(help=f"{FEATURES} [default: classic]")]
Regions = Annotated[int | None, Option(min=1, help="The most regions per image. [default: 10; 16 for jseg]")]
Segmenter = Annotated[str | None, Option(help=f"{' or '.join(SEGMENTERS)}. [default: ncut]")]
Size = Annotated[
    int | None, Option(min=1, help="Work on images with their longer side at most this. [default: 384]")
]
Groups = Annotated[
    str | None, Option(metavar="COLUMN", help="A column, such as the patient, that no fold may split.")
]
ReportFile = Annotated[Path | None, Option(help="Write a self-contained HTML report to this file.")]
Json = Annotated[bool, Option("--json", help="Print JSON, not a table.")]
BatchSize = Annotated[int | None, Option(min=1, help="Images per batch. [default: to suit the device]")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Seed = Annotated[
    int,
    Option(min=0, max=2**32, help="Seeds the cut, the learner and the folds. A fitted model keeps its own."),
]
