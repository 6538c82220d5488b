"""``torchmil extract``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from torchmil.cli.options import (
    BatchSize,
    Device,
    Features,
    Regions,
    Seed,
    Segmenter,
    Size,
)
from torchmil.cli.printing import plain
from torchmil.errors import InputError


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
    from torchmil.cli.common import Failures, Stages
    from torchmil.extraction import Extractor
    from torchmil.inputs import open_inputs
    from torchmil.inputs.sharding import extract_to_folder
    from torchmil.io import check_writable
    from torchmil.runtime.ranks import join_ranks

    stages = Stages(features, regions, segmenter, size, seed)
    check_writable(out, folder=True)
    inputs = open_inputs([images])
    if not inputs.has_pixels:
        raise InputError(f"{images}: already holds bags; extract takes images")
    with join_ranks(device) as ranks:
        extractor = Extractor(**stages.arguments(inputs)).place(ranks.device, batch_size)
        failures = Failures(quiet=ranks.rank > 0)
        total, reused = extract_to_folder(inputs, extractor, out, ranks, failures, True)
    if ranks.rank == 0:
        print(plain(f"{out} holds {total} bags: {total - reused} extracted now, {reused} already there"))
    failures.finish()
