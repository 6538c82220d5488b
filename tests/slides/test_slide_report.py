"""The HTML report of slides, in a real browser."""

import io
import re

import numpy as np
import pytest
from bench.slides import write_giant
from PIL import Image

from torchmil import Annotator, InputError, LinearProbe, Tiling
from torchmil.io import open_slide
from torchmil.report import Report

SIZE = 30_000, 20_000  # at 0.25 microns per pixel


@pytest.fixture(scope="module")
def giant(tmp_path_factory, cohort):
    """The slide's path, and a report of it and of a small one. Both are said to have no lesion."""
    path = tmp_path_factory.mktemp("giant") / "giant.tif"
    write_giant(path, 4000, SIZE)
    model = Annotator(features="color_moments", learner=LinearProbe(), tiling=Tiling(2.0, 32), mask_steps=0)
    report = Report(model.fit(cohort / "train", cohort / "labels.csv"))
    for result in model.annotate([path, cohort / "new" / "1.tif"]):
        report.add(result, [])
    return path, report


def is_in_view(page, selector):
    box, window = page.locator(selector).last.bounding_box(), page.viewport_size
    across = 0 <= box["x"] <= window["width"] - box["width"]
    return across and 0 <= box["y"] <= window["height"] - box["height"]


def test_a_folder_zooms_to_the_very_cells(visit, giant, tmp_path):
    path, report = giant
    said = []
    report.write(f"{tmp_path}/report/", announce=lambda text: said.append((text, any(tmp_path.iterdir()))))
    ((text, had_begun),) = said
    written = sum(file.stat().st_size for file in tmp_path.rglob("*.*")) / 1e6
    assert not had_begun and int(re.search(r"(\d+) MB", text)[1]) == pytest.approx(written, rel=0.4)

    x, y = SIZE[0] // 2 + 2000, SIZE[1] // 2
    page = visit(tmp_path / "report" / "index.html", f"#open=giant.tif&mask=0&view=-1_{x}_{y}")
    page.wait_for_load_state("networkidle")
    assert page.is_hidden(".detail")
    box = page.locator("#map").bounding_box()
    middle = {
        "x": box["width"] / 2 - 100,
        "y": box["y"] + box["height"] / 2 - 100,
        "width": 200,
        "height": 200,
    }
    shown = np.asarray(Image.open(io.BytesIO(page.screenshot(clip=middle))).convert("RGB"))[..., 1]
    with open_slide(path) as slide:
        true = slide.view((x - 204, y - 204, 408, 408), (204, 204))[..., 1]
    shifts = [true[i : i + 200, j : j + 200] for i in range(5) for j in range(5)]
    assert max(np.corrcoef(shown.ravel(), each.ravel())[0, 1] for each in shifts) > 0.95
    bar = page.locator(".leaflet-control-scale-line")
    assert float(bar.inner_text().removesuffix(" µm")) == pytest.approx(
        0.5 * bar.bounding_box()["width"], 0.01
    )

    # Beside the tiles the finest level has no square, and a coarser one shows what lies there.
    left, top, *_ = page.evaluate("opened.box")
    visit(tmp_path / "report" / "index.html", f"#open=giant.tif&view=0_{left - 600}_{top - 600}")
    fills = page.locator(".leaflet-tile").evaluate_all(
        "tiles => tiles.map(tile => tile.style.backgroundSize)"
    )
    assert fills and all(fills)


def test_one_file_is_cropped_and_says_where_its_detail_ends(visit, giant, tmp_path, monkeypatch):
    monkeypatch.setattr("torchmil.report.pictures._SQUARES", 40)
    giant[1].write(tmp_path / "r.html")
    page = visit(tmp_path / "r.html", "#tab=mistakes")
    assert "True no term" in page.inner_text(".card") and page.locator(".card image").count()
    visit(tmp_path / "r.html", "#open=giant.tif")
    assert page.evaluate("opened.box[2]") < 0.35 * SIZE[0]
    whole = page.locator("#map img").first.bounding_box()
    assert is_in_view(page, ".leaflet-control-scale-line") and whole["height"] > 600
    assert page.is_hidden(".detail")

    for size in ({"width": 1280, "height": 800}, {"width": 400, "height": 700}):
        page.set_viewport_size(size)
        page.locator("#best button").last.click()
        assert is_in_view(page, "#map .frame") and page.inner_text(".detail").startswith("Detail ends")
    page.set_viewport_size({"width": 1280, "height": 800})
    page.click("#fit")
    assert page.locator("#map .leaflet-backdrop-pane img").bounding_box() == pytest.approx(whole, abs=2)

    page.focus("#map")
    page.keyboard.press("+")
    page.wait_for_url("**view=*")
    zoomed = page.locator("#map .leaflet-backdrop-pane img").bounding_box()
    page.reload()
    assert page.locator("#map .leaflet-backdrop-pane img").bounding_box() == pytest.approx(zoomed, abs=2)
    assert zoomed["width"] > 1.5 * whole["width"]
    page.click("#fit")
    page.go_back()
    assert page.locator("#map .leaflet-backdrop-pane img").bounding_box() == pytest.approx(zoomed, abs=2)

    page.evaluate("void map.setView([-1e7, 1e7], map.getZoom() - 12, { animate: false })")
    far = page.locator("#map .leaflet-backdrop-pane img").bounding_box()
    assert far["width"] > 0.45 * whole["width"] and is_in_view(page, "#map .leaflet-backdrop-pane img")


def test_a_folder_replaces_only_an_earlier_report(slide_model, cohort, cli, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for _ in range(2):
        assert (
            "Writing a report of about"
            in cli("annotate", slide_model, cohort / "new", "--report", tmp_path).err
        )
    assert len(list(tmp_path.iterdir())) == 3
    (tmp_path / "index.html").write_text("my own site")
    with pytest.raises(InputError, match="is no torchmil report"):
        Report(Annotator()).write(tmp_path)
    assert (tmp_path / "index.html").read_text() == "my own site"
