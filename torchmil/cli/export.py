"""``torchmil export``."""

from pathlib import Path
from typing import Annotated

from typer import Option

from torchmil.cli.options import ModelFile, file_option
from torchmil.cli.printing import plain


def export(
    model: ModelFile,
    out: Annotated[Path, file_option("A .pt2 or .onnx file.")],
    tiles: Annotated[
        bool, Option("--tiles", help="For a model of slides with a backbone: take tiles, not features.")
    ] = False,
) -> None:
    """Write a model as a file that runs without torchmil, on one bag of any size."""
    from torchmil.annotator import load
    from torchmil.cli.outputs import check_outputs
    from torchmil.jobs import export as job

    check_outputs([out], model)
    loaded = load(model, "cpu")
    record = job.export(loaded, out, tiles=tiles)
    inputs = ", ".join(f"{name} {tuple(shape)}".replace("'", "") for name, shape in record["inputs"].items())
    print(plain(f"Wrote {out}, which takes {inputs}, and gives {' and '.join(record['outputs'])}"))
