import csv
import io
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from samples import quick
from sklearn.metrics import confusion_matrix

from torchmil import Annotation, Annotator, Bags, LinearProbe, NCut
from torchmil.bags.layouts import RegionMap
from torchmil.io import read_labels
from torchmil.io.atomic import write_bytes
from torchmil.io.images.reading import Picture
from torchmil.report import Report, heat_map, overlay
from torchmil.report.file_names import overlay_names
from torchmil.report.writers import csv_writer

HOSTILE = "</script><img src=x onerror=window.hit=1>$\\frac$"


def halves(name="x", terms=("left",)):
    scores = np.array([[0.9], [0.0]])
    grey = Picture(torch.full((3, 1, 2), 90, dtype=torch.uint8), 2)
    return Annotation(
        name,
        list(terms),
        dict.fromkeys(terms, 0.9),
        scores,
        None,
        RegionMap(torch.tensor([[0, 1]]), (50, 100)),
        grey,
    )


def test_pictures_mark_the_region_that_earned_the_term():
    pixels = np.asarray(overlay(halves(), side=200)).astype(int)
    assert (
        pixels.shape == (100, 200, 3)
        and np.ptp(pixels[10, 20]) > 30
        and np.ptp(pixels[:, 110:], axis=2).max() == 0
    )
    heat = np.asarray(heat_map(halves(), "left", side=200)).astype(int)
    assert heat[10, 20].sum() > heat[10, 180].sum() + 200


def test_csv_cells_are_never_formulas_and_read_back(tmp_path):
    file, terms = io.StringIO(), ["=SUM(A1)", "@cmd", "image"]
    csv_writer(file, terms)(halves("-1+1.jpg", terms))
    assert not any(
        cell.startswith(("=", "+", "-", "@"))
        for row in csv.reader(io.StringIO(file.getvalue()))
        for cell in row
    )
    (tmp_path / "p.csv").write_text(file.getvalue())
    labels = read_labels(tmp_path / "p.csv")
    assert (labels.images, labels.terms) == (["-1+1.jpg"], terms)


@pytest.mark.parametrize(
    "terms", [["a;b", "x|y"], ["one, two"], ["(1)"], ["猫、犬"], ["a\uff5cb"], ["it's;", 'a "b"', "c\\d"]]
)
def test_terms_with_separators_read_back_whole(terms, tmp_path):
    with (tmp_path / "p.csv").open("w", newline="") as file:
        write = csv_writer(file, terms)
        write(halves("a.png", terms))
        write(replace(halves("b.png", terms), terms=terms[:1]))
    labels = read_labels(tmp_path / "p.csv")
    assert sorted(labels.terms) == sorted(terms) and labels.matrix.sum(1).tolist() == [len(terms), 1]


def test_a_carriage_return_starts_no_row():
    file = io.StringIO()
    csv_writer(file, ["left"])(halves("cr\r=1+1.png"))
    assert file.getvalue() == 'image,terms,left\n"cr\r=1+1.png",left,0.9\n'


def test_overlays_can_all_be_written(tmp_path):
    long = ["x" * 251 + ".jpg", "x" * 251 + ".png", "é" * 125 + ".jpg", "é" * 125 + ".png", "y" * 300 + "/z"]
    names = ["a.jpg", "a.png/b.jpg", "a.jpg.png/c.jpg", *long]
    for name in overlay_names(names):
        write_bytes(tmp_path / name, b"")
    assert sum(path.is_file() for path in tmp_path.rglob("*")) == len(names)


def test_overlays_stay_in_their_folder_and_apart():
    names = overlay_names(["../../x.jpg", "/etc/x.jpg", "..\\x.jpg", "C:\\a\\X.png", ".."])
    assert len({name.casefold() for name in names}) == 5
    assert not any(".." in name or name.startswith("/") or ":" in name for name in names)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if program is None:
        pytest.skip("no Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


def test_the_report_works_in_a_browser_with_thousands_of_images(browser, mosaics, tmp_path, device):
    terms = [[HOSTILE if term == "cat" else term for term in row] for row in mosaics.terms]
    annotator = Annotator(NCut(4), "dwt", quick("EBMIL"), device=device).fit(mosaics.images[:20], terms[:20])
    annotator.save(tmp_path / "m")
    from torchmil import load

    report, results = Report(load(tmp_path / "m")), annotator.annotate(mosaics.images)
    for result, truth in zip(results, terms):
        result.name += HOSTILE
        report.add(result, truth)
    report._items *= 100
    report.write(tmp_path / "report.html")

    page, problems = browser.new_page(), []
    page.on("pageerror", problems.append)
    page.on(
        "request", lambda request: request.url.startswith(("data:", "file:")) or problems.append(request.url)
    )
    page.goto((tmp_path / "report.html").as_uri())
    assert page.inner_text("#count").endswith("of 3000") and page.locator(".card").count() == 24

    confidence, cuts = annotator.predict_proba(mosaics.images), annotator.thresholds_
    margin = np.abs(confidence - cuts) / np.where(confidence >= cuts, 1 - cuts, cuts)
    assert page.locator(".card h2").first.inner_text() == results[margin.min(1).argmin()].name
    page.wait_for_function("document.querySelector('canvas').width === 192")
    pixels = "document.querySelector('canvas').getContext('2d').getImageData(0, 0, 192, 144).data"
    assert page.evaluate(f"new Set({pixels}).size") > 20

    page.select_option("#term", label=HOSTILE)
    having = sum(HOSTILE in (*result.terms, *truth) for result, truth in zip(results, terms))
    assert page.inner_text("#count").endswith(f"of {100 * having}")
    page.click("#next")
    assert page.inner_text("#count").startswith("25")
    page.click("[data-tab=plots]")
    assert page.locator("#plots img:visible").count() == 1
    page.click("[data-tab=prototypes]")
    page.locator("#prototypes img:visible").first.wait_for(timeout=5000)
    page.select_option("#term", "-1")
    page.click("[data-tab=mistakes]")
    mistaken = sum(set(result.terms) != set(truth) for result, truth in zip(results, terms))
    assert page.inner_text("#count").endswith(f"of {100 * mistaken}")
    assert not problems and page.evaluate("window.hit") is None


def test_the_report_of_classes_goes_by_the_strongest_rival(browser, tmp_path, device):
    rng, names = np.random.default_rng(0), ["a", "b", HOSTILE]
    true = np.arange(45) % 3
    bags, terms = Bags([rng.normal(size=(3, 3)) + np.eye(3)[c] for c in true]), [[names[c]] for c in true]
    annotator = Annotator(learner=LinearProbe(), device=device).fit(bags, terms)
    report = Report(annotator)
    for result, truth in zip(annotator.annotate(bags), terms):
        report.add(result, truth)
    report.write(tmp_path / "report.html")
    page, problems = browser.new_page(), []
    page.on("pageerror", problems.append)
    page.goto((tmp_path / "report.html").as_uri())

    confidence = annotator.predict_proba(bags)
    *_, second, best = np.sort(confidence).T
    order = np.argsort(best - second)
    assert page.locator(".card h2").all_inner_texts()[:5] == list(map(str, order[:5]))
    tick = page.locator(".card .predicted .bar i").first.evaluate("tick => parseFloat(tick.style.left)")
    assert tick == pytest.approx(100 * second[order[0]], abs=0.01)
    page.click("[data-tab=confusion]")
    given = np.array(annotator.terms_)[confidence.argmax(1)]
    expected = confusion_matrix(np.ravel(terms), given, labels=annotator.terms_)
    assert page.locator("#confusion td:visible").all_inner_texts()[1:] == list(map(str, expected.ravel()))
    assert not problems and page.evaluate("window.hit") is None
