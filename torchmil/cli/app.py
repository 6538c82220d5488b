"""The commands and their arguments. The work is imported on demand, so ``--help`` never waits for torch."""

import io
import signal
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from typer import Argument, Option

from torchmil import __version__
from torchmil.cli.printing import say
from torchmil.errors import InputError, one_line
from torchmil.registry import LEARNERS, SEGMENTERS

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)

_INPUTS = "A folder of images, extracted bags or feature files, or a bag file."
_FEATURES = (
    "A source, classic, pool, timm:NAME, hf:NAME, torchvision:NAME or a model's folder; join several with +."
)

Images = Annotated[Path, Argument(metavar="IMAGES", help=_INPUTS)]
Model = Annotated[Path, Argument(metavar="MODEL", help="A file that fit wrote.")]
LabelTable = Annotated[
    Path | None,
    Option(help="A table of images and terms, or a folder of class folders. A bag file has its own."),
]
Features = Annotated[str | None, Option(help=f"{_FEATURES} [default: classic]")]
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


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context, version: Annotated[bool, Option("--version", help="Print the version.")] = False
) -> None:
    """Learn to annotate images from image-level terms, and see which region earned each term."""
    if version or context.invoked_subcommand is None:
        print(f"torchmil {__version__}" if version else context.get_help())
        raise typer.Exit


@app.command()
def demo(
    out: Annotated[Path, Option(help="Where to write the results.")] = Path("torchmil-demo"),
    device: Device = "auto",
    seed: Seed = 0,
) -> None:
    """Train and test on composed mosaics, with no download."""
    from torchmil.cli import jobs

    jobs.demo(out, device, seed)


@app.command()
def fit(
    images: Images,
    labels: LabelTable = None,
    out: Annotated[Path, Option(help="The model file to write.")] = Path("model.safetensors"),
    learner: Annotated[str, Option(help=f"{', '.join(LEARNERS)}.")] = "ensemble",
    features: Features = None,
    regions: Regions = None,
    segmenter: Segmenter = None,
    size: Size = None,
    groups: Groups = None,
    batch_size: BatchSize = None,
    device: Device = "auto",
    seed: Seed = 0,
) -> None:
    """Learn from images and their terms."""
    from torchmil.cli import jobs

    jobs.fit(
        images,
        labels,
        out,
        learner,
        jobs.Stages(features, regions, segmenter, size, seed),
        groups,
        batch_size,
        device,
    )


@app.command()
def annotate(
    model: Model,
    images: Annotated[
        list[Path], Argument(metavar="IMAGES...", help=f"Image or feature files. Or: {_INPUTS}")
    ],
    out: Annotated[Path | None, Option(help="A .csv or .jsonl file. [default: CSV on stdout]")] = None,
    overlays: Annotated[
        Path | None, Option(help="A folder for pictures of which region earned each term.")
    ] = None,
    report: ReportFile = None,
    instances: Annotated[
        Path | None, Option(help="A CSV of every instance's scores and coordinates.")
    ] = None,
    batch_size: BatchSize = None,
    device: Device = "auto",
    seed: Seed = 0,
) -> None:
    """Give new images their terms. Also runs under torchrun."""
    from torchmil.cli import jobs

    jobs.annotate(model, images, jobs.Outputs(out, instances, overlays, report), batch_size, device)


@app.command()
def evaluate(
    model: Model,
    images: Images,
    labels: LabelTable = None,
    masks: Annotated[Path | None, Option(help="A folder of masks, named like their images.")] = None,
    mask_values: Annotated[Path | None, Option(help="A table of value,term for the masks.")] = None,
    as_json: Json = False,
    report: ReportFile = None,
    batch_size: BatchSize = None,
    device: Device = "auto",
    seed: Seed = 0,
) -> None:
    """Score a model on labelled images, overall and per term."""
    if (masks is None) != (mask_values is None):
        raise InputError("--masks and --mask-values go together")
    from torchmil.cli import jobs

    outlines = (masks, mask_values) if masks and mask_values else None
    jobs.evaluate(model, images, labels, outlines, as_json, report, batch_size, device)


@app.command()
def extract(
    images: Annotated[Path, Argument(metavar="IMAGES", help="A folder of images.")],
    out: Annotated[Path, Option(help="The folder for the bags.")],
    features: Features = None,
    regions: Regions = None,
    segmenter: Segmenter = None,
    size: Size = None,
    batch_size: BatchSize = None,
    device: Device = "auto",
    seed: Seed = 0,
) -> None:
    """Cut and describe images once, for the other commands to reuse. Resumes, and runs under torchrun."""
    from torchmil.cli import jobs

    jobs.extract(images, out, jobs.Stages(features, regions, segmenter, size, seed), batch_size, device)


@app.command()
def compare(
    images: Images,
    labels: LabelTable = None,
    features: Annotated[
        list[str] | None, Option(help=f"{_FEATURES} Repeat it, or use commas. [default: dwt,classic]")
    ] = None,
    learner: Annotated[
        list[str] | None,
        Option(
            "--learner",
            "--learners",
            help="Repeat it, or use commas. [default: citation-knn,gpmil,ebmil,ensemble]",
        ),
    ] = None,
    folds: Annotated[int, Option(min=2, help="How many folds.")] = 5,
    groups: Groups = None,
    regions: Regions = None,
    segmenter: Segmenter = None,
    size: Size = None,
    as_json: Json = False,
    device: Device = "auto",
    seed: Seed = 0,
) -> None:
    """Cross-validate features x learners on your data, extracting once."""
    from torchmil.cli import jobs

    specs, learners = (
        [part.strip() for value in values or () for part in value.split(",")]
        for values in (features, learner)
    )
    jobs.compare(
        images,
        labels,
        specs,
        learners,
        folds,
        groups,
        jobs.Stages(None, regions, segmenter, size, seed),
        as_json,
        device,
    )


def _fail(message: str, status: int = 2) -> NoReturn:
    say(f"error: {message}")
    sys.exit(status)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. A user's mistake is one line on stderr, and exit status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # any term prints in any locale, and piped CSV is UTF-8
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    # A polite kill unwinds like Ctrl-C, so that partial files are removed.
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *args, **kwargs: say(f"warning: {message}")
            status = app(args=arguments, prog_name="torchmil", standalone_mode=False)
            sys.stdout.flush()
    except InputError as error:
        _fail(str(error))
    except (KeyboardInterrupt, typer.Abort):
        status = 130
    except BrokenPipeError:
        status = 141
    except OSError as error:
        _fail(f"{error.filename or 'output'}: {error.strerror or error}")
    except Exception as error:
        if hasattr(error, "format_message"):  # a usage error; its class has moved between Typer's releases
            _fail(f"{error.format_message()} (see --help)")
        from torchmil.runtime import is_out_of_memory

        if not is_out_of_memory(error):
            raise
        _fail(f"out of memory, even in the smallest batches: {one_line(error)}", 1)
    finally:
        signal.signal(signal.SIGTERM, before)
    if status:
        sys.exit(status)
