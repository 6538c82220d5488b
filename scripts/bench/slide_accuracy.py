"""Slide ROC AUC and the outlines' IoU, on slides composed from lung_he and ucsb_breast."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely
from PIL import Image
from sklearn.metrics import roc_auc_score

from bench.datasets import Extractions, folder, labels
from bench.tables import heading, row
from torchmil import Annotation, Annotator, Tiling
from torchmil.cli.extracting import extract_to_folder
from torchmil.core.errors import reraise
from torchmil.core.ranks import Ranks
from torchmil.demo import GLASS, compose_slide, patchwork, write_pyramid
from torchmil.extraction.stages import fingerprint
from torchmil.extraction.tiles import TileExtractor
from torchmil.inputs.opening import as_inputs

SIZE, COUNTS = (2016, 1568), {"train": 24, "test": 20, "shifted": 20}
SCANNERS = (1, 1, 2, 2)  # 0.5 and 0.25 microns per pixel, for both labels


def lung_tiles(split: str) -> list[tuple[np.ndarray, np.ndarray]]:
    root = folder("lung_he")
    return [
        (
            np.asarray(Image.open(root / "images" / name)),
            np.asarray(Image.open(root / "masks" / f"{name[:-4]}.png")),
        )
        for name in labels("lung_he", split).images
    ]


def pieces(name: str, split: str) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Without tumour, and with. No test slide shares a source image with a training slide."""
    if name == "lung_he":
        shares = [(pixels, (mask == 1).mean()) for pixels, mask in lung_tiles(split)]
        return [p for p, share in shares if share == 0], [p for p, share in shares if share > 0.7]
    paths = sorted((folder(name) / "images").iterdir())
    paths = [path for path in paths if path.name.startswith("ytma49") == (split == "train")]
    benign, malignant = (
        [
            quarter
            for path in paths
            if kind in path.name
            for half in np.vsplit(np.asarray(Image.open(path)), 2)
            for quarter in np.hsplit(half, 2)
        ]
        for kind in ("benign", "malignant")
    )
    return benign, malignant


def shift_stain(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Another laboratory: each stain is 0.6 to 1.6 times as strong, and each channel 0.85 to 1.15 times."""
    stains = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
    change = np.linalg.inv(stains) @ np.diag([*np.exp(rng.uniform(-0.5, 0.47, 2)), 1]) @ stains
    change = (change * rng.uniform(0.85, 1.15, 3)).astype(np.float32)
    glass = np.array(GLASS, np.float32)
    return (glass * np.exp(np.log(np.maximum(pixels, 1) / glass) @ change)).clip(0, 255).astype(np.uint8)


def compose(cache: Path, name: str, split: str, radii: tuple[float, float] = (0.15, 0.26)) -> Path:
    """Every second slide has a tumour. "shifted" is the test set again, with other stains."""
    out = cache / "composed" / name / split
    if not (out / "done").exists():
        out.mkdir(parents=True, exist_ok=True)
        tissue, tumour = pieces(name, "train" if split == "train" else "test")
        for i in range(COUNTS[split]):
            rng = np.random.default_rng([i, split == "train"])
            pixels, mask = compose_slide(tissue, tumour if i % 2 else [], SIZE, rng, radii=radii)
            pixels = shift_stain(pixels, rng) if split == "shifted" else pixels
            write_pyramid(out / f"{i:02}.tif", pixels, 0.5, enlarge=SCANNERS[i % 4])
            (out / f"{i:02}.truth").write_text(json.dumps((mask[4::8, 4::8] == 1).astype(int).tolist()))
        (out / "done").touch()
    return out


def small_lesions(work: Extractions, repeats: int | None) -> None:
    """Composed lung slides of about 160 tiles, whose lesions are two to three tiles wide."""
    heading("Small lesions on composed slides", "ROC AUC", "IoU")
    train, test = (
        compose(work.cache / "small", "lung_he", split, (0.06, 0.09)) for split in ("train", "test")
    )
    annotator = Annotator(tiling=Tiling(0.5, 112), device=work.device)
    annotator.fit(train, [["tumour"] * (i % 2) for i in range(COUNTS["train"])])
    row(*scores(annotator.annotate(test), test))


def outlined(result: Annotation, term: str, shape: tuple[int, ...]) -> np.ndarray:
    """Which of a grid of points over the slide lie inside the term's exported outlines."""
    width, height = result.layout.slide_size
    y, x = np.meshgrid(
        *((np.arange(n) + 0.5) * side / n for n, side in zip(shape, (height, width))), indexing="ij"
    )
    inside = np.zeros(shape, bool)
    for feature in result.outlines()["features"]:
        if feature["properties"]["classification"]["name"] == term:
            inside |= shapely.contains_xy(shapely.geometry.shape(feature["geometry"]), x, y)
    return inside


def scores(results: list[Annotation], slides: Path) -> tuple[float, float]:
    truth = np.array([json.loads(path.read_text()) for path in sorted(slides.glob("*.truth"))], bool)
    found = np.array([outlined(result, "tumour", truth.shape[1:]) for result in results])
    auc = roc_auc_score(truth.any((1, 2)), [result.scores["tumour"] for result in results])
    return float(auc), float((found & truth).sum() / (found | truth).sum())


def bags(work: Extractions, slides: Path, tiling: Tiling, features: str) -> Path:
    extractor = TileExtractor(tiling, features).place(work.device, None)
    out = work.cache / f"slides-{slides.parent.name}-{slides.name}-{fingerprint(extractor)[:12]}"
    source = as_inputs(slides).tiled(tiling).through(extractor, None)
    extract_to_folder(source, out, Ranks(work.device), reraise)
    return out


def from_slide_labels(work: Extractions, name: str, features: str, tiling: Tiling) -> None:
    train, *tests = (compose(work.cache, name, split) for split in COUNTS)
    terms = [["tumour"] * (i % 2) for i in range(COUNTS["train"])]
    model = Annotator(device=work.device).fit(bags(work, train, tiling, features), terms)
    found = [scores(model.annotate(bags(work, test, tiling, features)), test) for test in tests]
    row(name, features, "yes" if tiling.stain else "no", *found[0], *found[1])


def from_tile_labels(work: Extractions) -> None:
    """lung_he's test tiles, edge to edge with their own masks, from an offset that the tiling cannot know."""
    model = Annotator(device=work.device).fit(folder("lung_he") / "images", labels("lung_he", "train"))
    rng = np.random.default_rng(2)  # its offset keeps the pieces' real borders away from the fields' grid
    both = patchwork([np.dstack(pair) for pair in lung_tiles("test")], (1120, 1344), rng)
    write_pyramid(work.cache / "fields.tif", both[..., :3], 0.5, enlarge=2)
    truth = both[::2, ::2, 3]
    heading(
        "A model of lung_he's tiles, across a composed slide", "Overlap", "Tumour IoU", "Stroma IoU", "Seams"
    )
    for overlap in (0.0, 0.5):
        model.set_params(tiling=Tiling(0.5, 112, overlap=overlap))
        (result,) = model.annotate([work.cache / "fields.tif"])
        found = {
            value: outlined(result, term, truth.shape) & (truth > 0)
            for value, term in ((1, "tumour"), (2, "stroma"))
        }
        ious = [float((each & (truth == v)).sum() / (each | (truth == v)).sum()) for v, each in found.items()]
        changes = np.diff(result.slide_map.mask(*truth.shape), axis=1).astype(bool).mean(0)
        row(f"{overlap:g}", *ious, f"{changes[55::56].mean() / changes.mean():.1f}x")


def slides(work: Extractions, repeats: int | None, features: tuple[str, ...] = ("classic",)) -> None:
    """Composed slides: ROC AUC and IoU, with and without stain normalisation."""
    columns = "ROC AUC", "IoU", "ROC AUC, shifted stain", "IoU, shifted stain"
    heading("Composed slides, from slide labels", "Pieces", "Features", "--stain", *columns)
    for spec in features:
        for name in ("lung_he", "ucsb_breast"):
            for stain in (False, True):
                from_slide_labels(work, name, spec, replace(Tiling(), stain=stain))


def slide_backbone(work: Extractions, repeats: int | None) -> None:
    """The same slides with resnet18."""
    slides(work, repeats, ("timm:resnet18.a1_in1k",))


def slide_fields(work: Extractions, repeats: int | None) -> None:
    """A model of lung_he's tiles across a composed slide: IoU and seams."""
    from_tile_labels(work)
