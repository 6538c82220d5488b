"""The arguments that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from torchmil.cli.paths import file_option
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
Regions = Annotated[int | None, Option(min=1, help="The most regions per image. [default: 16; 10 on colour]")]
Affinity = Annotated[
    str | None,
    Option(help="Cut on features or on colour. [default: features; colour after --regions or --segmenter]"),
]
Segmenter = Annotated[str | None, Option(help=f"{' or '.join(SEGMENTERS)}. [default: ncut]")]
Size = Annotated[
    int | None, Option(min=1, help="Work on images with their longer side at most this. [default: 384]")
]
Groups = Annotated[
    str | None, Option(metavar="COLUMN", help="A column, such as the patient, that no fold may split.")
]
ReportFile = Annotated[Path | None, file_option("Write a self-contained HTML report to this file.")]
Json = Annotated[bool, Option("--json", help="Print JSON, not a table.")]
BatchSize = Annotated[int | None, Option(min=1, help="Images per batch. [default: to suit the device]")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Seed = Annotated[
    int,
    Option(min=0, max=2**32, help="Seeds the cut, the learner and the folds. A fitted model keeps its own."),
]
LabelColumn = Annotated[
    list[str] | None,
    Option(metavar="COLUMN", help="The column to learn; repeat it for several. A blank or NA is unknown."),
]
ImageColumn = Annotated[str | None, Option(metavar="COLUMN", help="The column that names the files.")]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="The table's encoding, such as cp1251 or gbk, if not Unicode.")
]
Sheet = Annotated[str | None, Option(metavar="NAME", help="The sheet of an xlsx table. [default: the first]")]
Slides = Annotated[
    Path | None,
    Option(
        metavar="TABLE", help="A table of each patient's files, joined to --labels on their shared column."
    ),
]
JoinOn = Annotated[
    str | None, Option(metavar="COLUMN", help="The column to join on, if the two tables share several.")
]
BagBy = Annotated[
    str | None,
    Option(metavar="COLUMN", help="Make one bag of all files with the same value here, such as a patient's."),
]
SkipMissing = Annotated[bool, Option("--skip-missing", help="Leave out, and count, rows that have no file.")]
