"""Run the notebooks, and store them with their outputs. Their pictures become JPEGs, which keeps them small.

python scripts/run_notebooks.py [NOTEBOOK...]
"""

import base64
import io
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image

ROOT = Path(__file__).parents[1]


def as_jpeg(encoded: str) -> str:
    content = io.BytesIO()
    Image.open(io.BytesIO(base64.b64decode(encoded))).convert("RGB").save(
        content, "JPEG", quality=78, optimize=True
    )
    return base64.b64encode(content.getvalue()).decode()


def run(path: Path) -> None:
    notebook = nbformat.read(path, 4)
    NotebookClient(notebook, timeout=600, record_timing=False).execute()
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        # Warnings name files on this machine.
        cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
        for data in (output.data for output in cell.outputs if "image/png" in output.get("data", ())):
            data["image/jpeg"] = as_jpeg(data.pop("image/png"))
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for each in map(Path, sys.argv[1:]) if sys.argv[1:] else sorted((ROOT / "notebooks").glob("*.ipynb")):
        run(each)
