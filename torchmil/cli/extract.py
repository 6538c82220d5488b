"""``torchmil extract``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from torchmil.cli.options import (
    Affinity,
    BatchSize,
    Device,
    Features,
    Regions,
    Seed,
    Segmenter,
    Size,
)
from torchmil.cli.printing import plain
from torchmil.cli.slide_options import KeepInk, Mpp, Overlap, SlideMpp, SlideOptions, Stain, Tile
from torchmil.errors import InputError, check_choice


def extract(
    images: Annotated[Path, Argument(metavar="IMAGES", help="A folder of images or slides.")],
    out: Annotated[Path, Option(help="The folder for the bags.")],
    features: Features = None,
    regions: Regions = None,
    segmenter: Segmenter = None,
    affinity: Affinity = None,
    size: Size = None,
    mpp: Mpp = None,
    tile: Tile = None,
    slide_mpp: SlideMpp = None,
    overlap: Overlap = None,
    stain: Stain = False,
    keep_ink: KeepInk = False,
    kind: Annotated[
        str, Option("--format", help="shards; or for slides, h5 (as CLAM and TRIDENT write it) or stamp.")
    ] = "shards",
    batch_size: BatchSize = None,
    device: Device = "auto",
    seed: Seed = 0,
) -> None:
    """Cut and describe images once, for the other commands to reuse. Resumes, and runs under torchrun."""
    from torchmil.cli.common import Failures, Stages
    from torchmil.extraction import Extractor, TileExtractor
    from torchmil.inputs import open_inputs
    from torchmil.inputs.exporting import export_slides
    from torchmil.inputs.sharding import extract_to_folder
    from torchmil.io import check_writable
    from torchmil.runtime.ranks import join_ranks

    stages = Stages(features, regions, segmenter, size, seed, affinity)
    check_writable(out, folder=True)
    stages = stages.resuming(out)
    inputs = open_inputs([images])
    if not inputs.has_pixels:
        raise InputError(f"{images}: already holds bags; extract takes images")
    check_choice("--format", kind, ("shards", "h5", "stamp"))
    tiling = SlideOptions(mpp, tile, slide_mpp, overlap, stain, keep_ink).tiling(inputs)
    if kind != "shards" and tiling is None:
        raise InputError(f"--format {kind} is for slides, and needs --mpp")
    with join_ranks(device) as ranks:
        extractor = (TileExtractor if tiling else Extractor)(**stages.arguments(inputs, tiling))
        extractor.place(ranks.device, batch_size)
        failures = Failures(quiet=ranks.rank > 0)
        if isinstance(extractor, TileExtractor):
            extractor.expect(tiling, ranks.rank == 0)
        if isinstance(extractor, TileExtractor) and kind != "shards":
            total, reused = export_slides(inputs, extractor, out, ranks, failures, True, kind == "stamp")
        else:
            total, reused = extract_to_folder(inputs, extractor, out, ranks, failures, True)
    if ranks.rank == 0:
        print(plain(f"{out} holds {total} bags: {total - reused} extracted now, {reused} already there"))
    failures.finish()
