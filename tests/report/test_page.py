"""The HTML report of photographs and bags, in a real browser."""

import io
import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from samples import quick
from sklearn.metrics import confusion_matrix

import torchmil
from torchmil import Annotation, Annotator, Bags, LinearProbe, NCut
from torchmil.core.layouts import RegionMap
from torchmil.core.style import term_color
from torchmil.demo import make_cohort
from torchmil.evaluation import summarize
from torchmil.report import Report

HOSTILE = "</script><img src=x onerror=window.hit=1>$\\frac$"


@pytest.fixture(scope="module")
def many(mosaics, tmp_path_factory, device):
    """A report of 30 images, each 167 times; and its model, results and true terms."""
    folder = tmp_path_factory.mktemp("many")
    terms = [[HOSTILE if term == "cat" else term for term in row] for row in mosaics.terms]
    images = [image[::4, ::4] for image in mosaics.images]
    annotator = Annotator(NCut(4), "dwt", quick("EBMIL"), device=device).fit(images[:20], terms[:20])
    annotator.save(folder / "m")
    report, results = Report(torchmil.load(folder / "m")), annotator.annotate(images)
    for result, truth in zip(results, terms):
        result.name = f"10_{result.name}{HOSTILE}"
        report.add(result, truth)
    report._items *= 167
    report.write(folder / "report.html")
    return folder / "report.html", annotator, results, terms


def names(page):
    return page.locator(".card h2").all_inner_texts()


def count(page):
    return page.locator(".count").first.inner_text()


def focused(page):
    return page.evaluate("document.activeElement.innerText")


def test_5000_images_are_sorted_filtered_and_paged(visit, many):
    path, annotator, results, terms = many
    page = visit(path)
    assert count(page).endswith("of 5010") and len(names(page)) == 24
    confidence, cuts = np.array([list(each.scores.values()) for each in results]), annotator.thresholds_
    margin = np.abs(confidence - cuts) / np.where(confidence >= cuts, 1 - cuts, cuts)
    assert names(page)[0] == results[margin.min(1).argmin()].name
    assert any(f"needs {cut:.2f}" in page.locator(".card").first.inner_text() for cut in cuts)

    page.select_option("#term", label=HOSTILE)
    having = sum(HOSTILE in (*result.terms, *truth) for result, truth in zip(results, terms))
    assert count(page).endswith(f"of {167 * having}")
    page.get_by_role("button", name="Next").last.click()
    assert count(page).startswith("25") and page.locator(".card").first.bounding_box()["y"] > 0
    page.click("[data-tab=plots]")
    assert page.locator("#plots img:visible").count() == 1
    page.click("[data-tab=prototypes]")
    page.locator("#prototypes img:visible").first.wait_for()
    page.select_option("#term", "")
    page.click("[data-tab=mistakes]")
    mistaken = sum(set(result.terms) != set(truth) for result, truth in zip(results, terms))
    assert count(page).endswith(f"of {167 * mistaken}")
    page.locator(".card a").first.click()
    assert page.inner_text("#terms tr:has(:checked) .verdict") in ("wrong", "missed")
    visit(path, "#order=name&page=14")
    assert names(page)[0] == results[2].name  # 10_2 comes before 10_10


def test_the_keyboard_alone_will_do_and_back_restores_the_view(visit, many, tmp_path):
    page = visit(many[0])
    page.get_by_role("button", name="Next").first.focus()
    page.keyboard.press("Enter")
    assert count(page).startswith("25") and focused(page) == "Next"
    page.keyboard.press("Tab")
    name = names(page)[0]
    page.keyboard.press("Enter")
    assert page.inner_text("#name") == name
    page.locator("#terms input").first.focus()
    for _ in range(2):
        page.keyboard.press("ArrowDown")
    assert page.locator("#map .heat").count() == 1 and page.locator("#terms input").nth(2).is_checked()
    seen = page.url, page.inner_text("#viewer"), page.get_attribute("#map .heat", "src")

    (tmp_path / "other.html").write_text("elsewhere")
    visit(tmp_path / "other.html")
    for come_back in (page.go_back, page.reload):
        come_back()
        assert (page.url, page.inner_text("#viewer"), page.get_attribute("#map .heat", "src")) == seen
        assert page.locator("#terms input").nth(2).is_checked()
    page.keyboard.press("Escape")
    assert page.is_hidden("#viewer") and focused(page) == name and count(page).startswith("25")
    page.go_back()
    assert page.inner_text("#name") == name


def test_a_photograph_shows_the_exported_mask_the_truth_and_the_runs_warnings(
    visit, cli, model, folder, annotator, tmp_path
):
    shutil.copytree(folder / "images", tmp_path / "new", ignore=lambda _, files: sorted(files)[2:])
    Image.new("RGB", (64, 48), "white").save(tmp_path / "new" / "blank.png")
    (tmp_path / "new" / "broken.jpg").write_text("no image")
    outputs = "--report", tmp_path / "r.html", "--masks", tmp_path / "masks"
    assert cli("annotate", model, tmp_path / "new", *outputs).status == 2
    page = visit(tmp_path / "r.html", "#order=warnings")
    assert all(name in page.inner_text("#notes") for name in ("broken.jpg", "blank.png"))
    assert all(
        fact in page.inner_text("#about") for fact in (model.name, "CitationKNN", torchmil.__version__)
    )
    assert "no call" in page.locator(".card", has_text="blank.png").inner_text().lower()

    page.click(".card >> text=m00.png")
    exported = np.asarray(Image.open(tmp_path / "masks" / "m00.png"))
    shown = np.zeros_like(exported)
    for column, rings in page.evaluate("opened.mask").items():
        inside = np.zeros(exported.shape, bool)
        for ring in rings:
            drawn = Image.new("1", tuple(8 * side for side in exported.shape[::-1]))
            ImageDraw.Draw(drawn).polygon([8 * value for value in ring], 1)
            inside ^= np.asarray(drawn)[4::8, 4::8]
        shown[inside] = int(column) + 1
    assert (shown == exported).mean() > 0.99 and page.locator("#map .mask").count()
    assert page.locator("#map img").first.bounding_box()["width"] > 800

    truth = (
        "--labels",
        folder / "labels.csv",
        "--masks",
        folder / "masks",
        "--mask-values",
        folder / "values.csv",
    )
    assert cli("evaluate", model, folder / "images", *truth, "--report", f"{tmp_path}/folder/").status == 0
    visit(tmp_path / "folder" / "index.html", "#open=m00.png")
    assert page.locator("#map .true-mask").count() == page.evaluate("opened.truth").count("1")


def test_a_cell_of_the_confusion_matrix_opens_its_cases(visit, tmp_path, device):
    rng, classes = np.random.default_rng(0), ["a", "b", HOSTILE]
    true = np.arange(45) % 3
    bags, terms = Bags([rng.normal(size=(3, 3)) + np.eye(3)[c] for c in true]), [[classes[c]] for c in true]
    annotator = Annotator(learner=LinearProbe(), device=device).fit(bags, terms)
    report = Report(annotator, coverage=0.9)
    for result, truth in zip(annotator.annotate(bags), terms):
        report.add(result, truth)
    report.write(tmp_path / "report.html")
    page = visit(tmp_path / "report.html")

    confidence = annotator.predict_proba(bags)
    *_, second, best = np.sort(confidence).T
    order = np.argsort(best - second)
    assert names(page)[:5] == list(map(str, order[:5]))
    tick = page.locator(".card .predicted .bar i").first.evaluate("tick => parseFloat(tick.style.left)")
    assert tick == pytest.approx(100 * second[order[0]], abs=0.01)
    assert f"90% set {', '.join(annotator.predict_sets(bags, 0.9)[order[0]])}" in page.inner_text(".card")
    page.click("[data-tab=confusion]")
    given = np.array(annotator.terms_)[confidence.argmax(1)]
    expected = confusion_matrix(np.ravel(terms), given, labels=annotator.terms_)
    assert page.locator("#confusion td:visible").all_inner_texts()[1:] == list(map(str, expected.ravel()))
    page.get_by_title("True a, predicted b").click()
    assert page.inner_text("#cell") == "True a, predicted b"
    assert sorted(map(int, names(page))) == np.flatnonzero((true == 0) & (given == "b")).tolist()


@pytest.mark.parametrize("task", ["regression", "ordinal"])
def test_an_outcome_has_its_worst_mistakes_and_each_hospital(visit, cli, tmp_path, monkeypatch, task):
    monkeypatch.chdir(tmp_path)
    rng, rows = np.random.default_rng(0), ["image,size,site"]
    (tmp_path / "bags").mkdir()
    for i in range(45):
        np.save(f"bags/{i}.npy", rng.normal(i % 3, 0.1, (3, 2)))
        rows.append(f"{i}.npy,{2 if i == 0 else i % 3},{HOSTILE if i < 15 else 'north'}")
    (tmp_path / "l.csv").write_text("\n".join(rows))
    labels = "bags", "--labels", "l.csv", "--label-column", "size"
    assert cli("fit", *labels, "--task", task, "--learner", "linear-probe", "--out", "m").status == 0
    assert cli("evaluate", "m", *labels, "--by", "site", "--report", "r.html").status == 0
    page = visit(tmp_path / "r.html", "#tab=mistakes")
    assert names(page)[0] == "0.npy" and "Observed 2" in page.inner_text(".card")
    page.click("[data-tab=groups]")
    assert page.locator("#groups th[scope=row]").all_inner_texts() == ["north", HOSTILE]
    north, other = (dot.bounding_box()["x"] for dot in page.locator("#groups circle").all())
    assert north > other


def halves(name, scores):
    """An annotation with the first of 16 terms on its left half, and the second on its right."""
    regions = np.zeros((2, len(scores)), np.float32)
    regions[0, 0] = regions[1, 1] = 1
    layout = RegionMap((torch.arange(40) // 20).expand(30, 40), (30, 40))
    return Annotation(
        name, ["t00", "t01"], {f"t{i:02}": score for i, score in enumerate(scores)}, regions, None, layout
    )


@pytest.fixture(scope="module")
def sixteen(tmp_path_factory):
    """Reports of the images b and c, and of a, b and c. The term t15 is unlikely, yet the closest call."""
    rng = np.random.default_rng(0)
    terms = [[f"t{i % 16:02}", f"t{(i + 1) % 16:02}"] for i in range(48)]
    annotator = Annotator(learner=LinearProbe(), device="cpu").fit(Bags(rng.normal(size=(48, 2, 3))), terms)
    annotator.thresholds_ = [0.5] * 15 + [0.0149]
    folder = tmp_path_factory.mktemp("sixteen")
    for file, images in (("first.html", "bc"), ("second.html", "abc")):
        report = Report(annotator, "a title")
        for name in images:
            report.add(halves(name, [0.9, 0.504] + [0.2] * 13 + [0.01489]), ["t00"])
        report.write(folder / file)
    return folder


def test_a_link_opens_the_same_image_in_a_later_report(visit, sixteen):
    page = visit(sixteen / "first.html")
    page.click(".card >> text=b")
    visit(sixteen / "second.html", "#" + page.url.partition("#")[2])
    assert (page.inner_text("#name"), page.title()) == ("b", "b \N{EN DASH} a title")
    page.mouse.move(1100, 700)
    page.mouse.wheel(0, 400)
    page.wait_for_timeout(200)
    assert page.evaluate("scrollY") == 0
    page.click("#close")
    assert page.title() == "a title"


def test_a_search_is_one_step_and_each_card_has_its_own_layers(visit, sixteen):
    page = visit(sixteen / "second.html", "#order=name")
    page.locator("#search").press_sequentially("xyz")
    assert count(page) == "No matches"
    page.go_back()
    assert page.url.endswith("#order=name") and names(page) == ["a", "b", "c"]
    page.locator(".card a").first.click()
    for leave in ("#viewer >> text=Next", "#close"):
        page.check("#heat")
        page.uncheck("#mask")
        page.click(leave)
        if leave == "#close":
            page.locator(".card a").last.click()
        assert page.is_checked("#mask") and not page.is_checked("#heat")


def test_both_terms_show_on_a_shared_border_and_one_can_be_shown_alone(visit, sixteen):
    page = visit(sixteen / "first.html", "#open=b")

    def sides():
        """Which of the two terms' colours lie just left of the middle, and which just right of it."""
        picture = np.asarray(Image.open(io.BytesIO(page.locator("#map").screenshot())).convert("RGB"))
        row, middle = picture[len(picture) // 2], picture.shape[1] // 2
        parts = row[middle - 8 : middle], row[middle : middle + 8]
        return [[t for t in (0, 1) if (part == term_color(t)).all(1).any()] for part in parts]

    assert sides() == [[0], [1]]
    page.check("#alone")
    assert sides() == [[0], []]


def test_the_closest_call_has_a_heat_map_and_its_figures_differ_from_its_threshold(visit, sixteen):
    page = visit(sixteen / "first.html", "#open=b")
    assert page.locator("#terms tr", has_text="t01").locator("td").all_inner_texts()[1:3] == [
        "0.504",
        "0.500",
    ]
    page.locator("#terms tr", has_text="t15").locator("input").check()
    assert page.locator("#map .heat").count() == 1 and page.inner_text("#unlisted").startswith("And 7 more.")
    visit(sixteen / "first.html", "#tab=by-term")
    rows = [page.locator("#by-term tr").nth(i).locator("th, td").all_inner_texts()[:3] for i in range(3)]
    assert rows == [["Term", "Called", "True"], ["t00", "2", "2"], ["t01", "2", "0"]]


def test_a_survival_report_says_first_whether_the_slides_add_to_the_clinic(visit, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_cohort("train", 100)
    make_cohort("test", 100, seed=1)
    survival = "--time-column", "days", "--event-column", "status", "--learner", "linear-probe"
    cli(
        "fit",
        "train/features",
        "--labels",
        "train/patients.csv",
        *survival,
        "--covariate",
        "age",
        "--out",
        "m",
    )
    cli("evaluate", "m", "test/features", "--labels", "test/patients.csv", "--report", "r.html")
    page = visit(tmp_path / "r.html", "#order=name")
    labels = torchmil.io.read_labels("test/patients.csv", time_column="days", event_column="status")
    by_age = summarize(labels.matrix, np.array(labels.column("age"), float), ["risk"], task="survival")[
        "c_index"
    ]
    first = page.locator("header > *").nth(1).inner_text()
    assert "Yes." in first and f"{by_age:.3f} for the clinic alone (age)" in first
    assert "100 patients" in page.inner_text("header") and "images" not in page.inner_text("body")
    card = page.inner_text(".card")
    assert (
        f"at {labels.matrix[0, 0]:g} days" in card
        and f"age {labels.column('age')[0]}" in card
        and "site A" in card
    )
    page.click("text=By site")
    assert page.locator("#groups th[scope=row]").count() == 3
