"""The options that several commands take. A group is a dataclass, whose every field is one option."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from torchmil.extraction.segmentation import SEGMENTERS

FEATURES = (
    "A feature source, classic, pool, timm:NAME, hf:NAME, torchvision:NAME or a model's folder; "
    "join several with +."
)


def file_option(help: str) -> Any:
    """As `Option`, but ``results/`` is refused, since `Path` would drop the slash and name a file."""
    return Option(help=help, parser=_file, metavar="FILE")


def _file(text: str | Path) -> Path:
    if os.path.basename(text) in ("", ".", ".."):
        raise BadParameter(f"'{text}' names a folder; add the name of a file")
    return Path(text)


def _column(help: str) -> Any:
    return Option(help=help, metavar="COLUMN")


def flag(name: str) -> str:
    """A field's name as it is typed."""
    return "--" + name.replace("_", "-")


def given(options: object, *names: str) -> list[str]:
    """The flags that were given, among those fields of a group."""
    values = {name: getattr(options, name) for name in names}
    return [flag(name) for name, value in values.items() if value is not None and value is not False]


@dataclass(frozen=True)
class InputOptions:
    """What to read, and how. None and False stand for an option that was not given."""

    images: Annotated[
        list[Path],
        Argument(
            metavar="IMAGES",
            help="Folders or files of images, slides or features; or extracted bags, or a bag file.",
        ),
    ]
    labels: Annotated[
        Path | None,
        Option(help="A table of images and their terms or covariates, or a folder of class folders."),
    ] = None
    label_column: Annotated[
        list[str] | None, _column("The column to learn; repeat it for several. A blank or NA is unknown.")
    ] = None
    time_column: Annotated[
        str | None, _column("For survival: the time to the event or to the last visit.")
    ] = None
    event_column: Annotated[
        str | None, _column("For survival: 1 or Dead if the event came, else 0 or Alive.")
    ] = None
    censored_column: Annotated[
        str | None, _column("In place of --event-column: 1 if the event did not come.")
    ] = None
    grades: Annotated[
        str | None,
        Option(metavar="A,B,C", help="For --task ordinal: the grades, lowest first, if not evident."),
    ] = None
    covariate: Annotated[
        list[str] | None, _column("A column such as age that the model uses too; repeat it for several.")
    ] = None
    image_column: Annotated[str | None, _column("The column that names the files.")] = None
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="The table's encoding, such as cp1251, if not Unicode.")
    ] = None
    sheet: Annotated[str | None, Option(metavar="NAME", help="The sheet of an xlsx table.")] = None
    slides: Annotated[Path | None, Option(metavar="TABLE", help="A table of each patient's files.")] = None
    join_on: Annotated[
        str | None, _column("Joins --labels to --slides. Write LEFT=RIGHT if their headers differ.")
    ] = None
    bag_by: Annotated[
        str | None, _column("Make one bag of all files with the same value here, such as a patient's.")
    ] = None
    skip_missing: Annotated[
        bool, Option("--skip-missing", help="Leave out, and count, rows that have no file.")
    ] = False
    mpp: Annotated[
        float | None,
        Option(help="Work on slides tile by tile, at this many microns per pixel; 0.5 is about 20x."),
    ] = None
    tile: Annotated[int | None, Option(min=16, help="The side of a tile, in pixels. [default: 224]")] = None
    overlap: Annotated[
        float | None,
        Option(min=0, max=0.9, help="How far tiles overlap. [default: 0; 0.5 for a model fitted on images]"),
    ] = None
    stain: Annotated[
        bool, Option("--stain", help="Normalise each slide's or image's haematoxylin and eosin.")
    ] = False
    keep_ink: Annotated[bool, Option("--keep-ink", help="Keep what looks like pen.")] = False
    min_tissue: Annotated[
        float | None, Option(min=0, max=1, help="The share of a tile that must be tissue. [default: any]")
    ] = None
    tissue: Annotated[
        Path | None, Option(metavar="DIR", help="Your own outlines of the tissue, named like the slides.")
    ] = None
    srgb: Annotated[
        bool | None, Option("--srgb/--no-srgb", help="Whether to apply the slides' colour profiles.")
    ] = None
    scene: Annotated[int | None, Option(min=0, help="Which image of each TIFF to read, from 0.")] = None
    plane: Annotated[int | None, Option(min=0, help="Which focal plane of each TIFF to read, from 0.")] = None
    slide_mpp: Annotated[
        float | None,
        Option(help="The slides' own microns per pixel, if their files lack it or get it wrong."),
    ] = None
    slide_folder: Annotated[
        Path | None,
        Option(metavar="DIR", help="The slides that feature files came from, for their pixels and size."),
    ] = None
    bits: Annotated[
        int | None,
        Option(min=1, max=32, help="The depth of 16-bit files that do not declare it, such as 12."),
    ] = None
    batch_size: Annotated[
        int | None, Option(min=1, help="Images or tiles per batch. [default: to suit the device]")
    ] = None

    @property
    def paths(self) -> list[Path | None]:
        """What is read, and so must not be written."""
        return [*self.images, self.labels, self.slides, self.tissue, self.slide_folder]


@dataclass(frozen=True)
class CutOptions:
    """How an image is cut into regions."""

    regions: Annotated[
        int | None, Option(min=1, help="The most regions per image. [default: 16; 10 with --affinity colour]")
    ] = None
    affinity: Annotated[
        str | None,
        Option(help="Cut on features or colour. [default: features]"),
    ] = None
    segmenter: Annotated[str | None, Option(help=f"{' or '.join(SEGMENTERS)}. [default: ncut]")] = None
    size: Annotated[
        int | None,
        Option(
            min=1, help="Work on images with their longer side at most this, unless oblong. [default: 384]"
        ),
    ] = None


ModelFile = Annotated[Path, Argument(metavar="MODEL", help="A file that fit wrote.")]
Features = Annotated[str | None, Option(help=f"{FEATURES} [default: classic]")]
Groups = Annotated[
    str | None, _column("A column, such as the hospital, that folds keep whole, as they do patients.")
]
Outlines = Annotated[
    Path | None,
    Option(
        metavar="DIR", help="Outlines for any few of the inputs, named like them: PNG, GeoJSON or ASAP XML."
    ),
]
MaskSteps = Annotated[
    int | None,
    Option(min=0, help="Steps of training for the head that draws masks; 0 for none. [default: by size]"),
]
TaskName = Annotated[
    str,
    Option(
        help="terms (any number per image), classes (exactly one), regression (a number), ordinal (a grade), "
        "survival, or auto to go by the table."
    ),
]
TopK = Annotated[
    int | None, Option(min=1, metavar="K", help="Give each image its K best terms, whatever the thresholds.")
]
Lesion = Annotated[
    str | None,
    Option(
        metavar="CLASS", help="Give a slide this class if one solid patch has it, whatever the majority says."
    ),
]
MaskValues = Annotated[
    Path | None,
    Option(help="A table of value,term: what the masks' values or the outlines' classes stand for."),
]
Coverage = Annotated[
    float | None,
    Option(
        metavar="P",
        help="Also give each image a set that holds this share of the truth, such as 0.9. "
        "For numbers and grades, the coverage of the intervals, which is 0.9 by default.",
    ),
]
Sensitivity = Annotated[
    float | None,
    Option(
        metavar="P", help="Set each term's threshold so that it finds this share of its cases, such as 0.95."
    ),
]
By = Annotated[str | None, _column("Also score each value of this column on its own, such as each hospital.")]
Curves = Annotated[
    Path | None, file_option("For survival: draw the risk groups' curves as a .png, .pdf or .svg file.")
]
ReportPath = Annotated[
    str | None,  # since a Path would drop the slash
    Option(
        metavar="FILE|DIR/", help="An HTML report: one file, or a folder in which slides zoom to the cells."
    ),
]
Json = Annotated[bool, Option("--json", help="Print JSON, not a table.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Seed = Annotated[
    int,
    Option(min=0, max=2**32, help="Seeds the cut, the learner and the folds. A fitted model keeps its own."),
]
