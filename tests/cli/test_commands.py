import csv
import io
import json
import shutil

import h5py
import numpy as np
import pytest
from PIL import Image
from samples import planted

import torchmil
from torchmil.cli import main
from torchmil.extraction.streaming import stream

QUICK = ("--features", "dwt", "--learner", "citation-knn")


def rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_fit_annotate_and_evaluate_agree_with_the_library(cli, folder, annotator, tmp_path):
    images, labels, model = folder / "images", folder / "labels.csv", tmp_path / "m.safetensors"
    assert cli("fit", images, "--labels", labels, "--out", model, *QUICK).status == 0
    table = rows(cli("annotate", model, images).out)
    np.testing.assert_allclose(
        [[float(row[t]) for t in annotator.terms_] for row in table],
        annotator.predict_proba(images),
        atol=1e-4,
    )

    done = cli(
        "annotate",
        model,
        images / "m01.png",
        images / "m02.png",
        "--out",
        tmp_path / "p.jsonl",
        "--overlays",
        tmp_path / "o",
    )
    records = [json.loads(line) for line in (tmp_path / "p.jsonl").read_text().splitlines()]
    assert (done.status, done.out, [";".join(r["terms"]) for r in records]) == (
        0,
        "",
        [row["terms"] for row in table[1:3]],
    )
    assert Image.open(tmp_path / "o" / "m01.png").size == (640, 480)

    masks = ("--masks", folder / "masks", "--mask-values", folder / "values.csv")
    scores = json.loads(cli("evaluate", model, images, "--labels", labels, *masks, "--json").out)
    assert scores["map"] == pytest.approx(
        annotator.learner_.score(*bags_and_labels(annotator, folder)), abs=0.01
    )
    assert scores["top_region_purity"] > 0.6 and list(scores["per_term"]) == annotator.terms_
    text = cli("evaluate", model, images, "--labels", labels, "--report", tmp_path / "r.html").out
    assert all(word in text for word in ("MAP", "ROC AUC", "Hamming", "calibration", "brick"))
    assert "Worst mistakes" in (tmp_path / "r.html").read_text()


def bags_and_labels(annotator, folder):
    ((batch,),) = stream(annotator.extractor_, torchmil.io.find_images(folder / "images"), [range(30)])
    return batch.bags, torchmil.io.read_labels(folder / "labels.csv").matrix


def test_compare_prints_each_pair(cli, folder):
    options = ("--features", "dwt,size", "--learner", "citation-knn", "--folds", 3, "--groups", "Patient")
    lines = cli("compare", folder / "images", "--labels", folder / "labels.csv", *options).out.splitlines()
    pairs = [[features, name] for features in ("dwt", "size") for name in ("citation-knn", "linear-probe")]
    assert sorted(line.split()[:2] for line in lines[1:5]) == pairs and lines[1].startswith("dwt")
    assert "The 95% intervals from 1000 resamples of the 10 groups:" in lines


def test_broken_images_are_listed_and_the_others_saved(cli, folder, model, tmp_path):
    images = shutil.copytree(folder / "images", tmp_path / "images")
    (images / "m04.png").write_bytes((images / "m04.png").read_bytes()[:500])
    (images / "m09.png").write_bytes(b"")
    annotated = cli("annotate", model, images, "--out", tmp_path / "p.csv")
    fitted = cli("fit", images, "--labels", folder / "labels.csv", "--out", tmp_path / "m", *QUICK)
    for result in (annotated, fitted):
        assert (
            result.status == 2
            and "m04.png: truncated" in result.err
            and "m09.png: the file is empty" in result.err
        )
    assert (
        len(rows((tmp_path / "p.csv").read_text()))
        == len(torchmil.load(tmp_path / "m").learner_.labels_)
        == 28
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit nowhere --labels {labels}", "nowhere: no such file"),
        ("fit {images} --labels nothing.csv", "nothing.csv: cannot read"),
        ("fit {images}", "give --labels"),
        ("fit {images} --labels {labels} --learner forest", "unknown learner 'forest'"),
        ("fit {images} --labels {labels} --features hog", "unknown features 'hog'"),
        ("fit {images} --labels {labels} --regions 0", "--regions"),
        ("fit {images} --labels {labels} --groups ward", "no column 'ward'"),
        ("fit {images} --labels {labels} --device cuda:99", "not available"),
        ("fit {images} --labels {labels} --out {labels}", "would be replaced"),
        ("fit {images} --labels {labels} --out {labels}/m.safetensors", "cannot write"),
        ("annotate {labels} {images}", "not a torchmil file"),
        ("annotate {model} {images} --out p.xlsx", ".csv or .jsonl"),
        ("annotate {model} {images} --overlays {images} --out p.csv", "lies among the inputs"),
        ("annotate {model} {images} --report {labels}/r.html", "cannot write"),
        ("evaluate {model} {images} --labels {labels} --masks {images}", "need --mask-values"),
        ("evaluate {model} {images} --labels {labels} --groups ward", "no column 'ward'"),
        ("evaluate {model} {images} --labels {labels} --coverage 90", "coverage must lie between"),
        ("annotate {model} {images} --coverage 1 --out p.csv", "coverage must lie between"),
        ("annotate {model} {images} --top-k 0", "--top-k"),
        ("compare {images} --labels {labels} --out {labels}", "would be replaced"),
        ("compare {images} --labels {labels} --out f.xlsx", "must end in .csv"),
        ("compare {images} --labels {labels} --groups patient --task classes", "exactly one term"),
        ("extract {images} --out {labels}", "not a folder"),
    ],
)
def test_a_mistake_is_one_line_before_any_work(cli, folder, model, arguments, message, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torchmil.NCut, "forward", lambda *_: pytest.fail("the work began"))
    places = {"images": folder / "images", "labels": folder / "labels.csv", "model": model}
    result = cli(*(word.format(**places) for word in arguments.split()))
    *before, error = result.err.splitlines()
    assert (result.status, result.out) == (2, "") and error.startswith("error: ") and message in error
    assert all(line.startswith(("Read the labels", "warning: ")) for line in before)
    assert not list(tmp_path.iterdir())


def test_slide_features_work_in_every_command(cli, tmp_path):
    (slides := tmp_path / "slides").mkdir()
    bags, y = planted(30, terms=1)
    for i, bag in enumerate([*bags, np.zeros((0, 4))]):
        with h5py.File(slides / f"s{i:02}.h5", "w") as file:
            file["features"], file["coords"] = bag, 256 * np.arange(2 * len(bag)).reshape(-1, 2)
    (tmp_path / "l.csv").write_text(
        "slide_id,label\n" + "".join(f"s{i:02},{'tumour' if v else 'normal'}\n" for i, (v,) in enumerate(y))
    )
    labels, model = ("--labels", tmp_path / "l.csv"), tmp_path / "m"
    assert cli("fit", slides, *labels, "--out", model, "--learner", "ebmil").status == 0
    assert json.loads(cli("evaluate", model, slides, *labels, "--json").out)["map"] > 0.95
    assert (
        json.loads(cli("compare", slides, *labels, "--learner", "mi-boosting", "--json").out)[0]["roc_auc"]
        > 0.7
    )
    result = cli(
        "annotate", model, slides, "--instances", tmp_path / "i.csv", "--report", tmp_path / "r.html"
    )
    assert result.status == 2 and "s30.h5: the bag is empty" in result.err and len(rows(result.out)) == 30
    instances = rows((tmp_path / "i.csv").read_text())
    assert len(instances) == sum(map(len, bags)) and (instances[1]["x"], instances[1]["y"]) == ("512", "768")


def test_a_bag_file_brings_its_own_labels(cli, tmp_path):
    bags, y = planted(30, terms=1)
    np.savetxt(
        tmp_path / "b.csv", [[y[i, 0], i, *row] for i, bag in enumerate(bags) for row in bag], delimiter=","
    )
    assert cli("fit", tmp_path / "b.csv", "--out", tmp_path / "m", "--learner", "ebmil").status == 0
    torchmil.CitationKNN().fit(bags, y[:, 0] == 1).save(tmp_path / "bare")
    assert json.loads(cli("evaluate", tmp_path / "m", tmp_path / "b.csv", "--json").out)["map"] > 0.95
    assert (
        np.mean(
            [
                row["terms"] == "True"
                for row in rows(cli("annotate", tmp_path / "bare", tmp_path / "b.csv").out)
            ]
            == y[:, 0]
        )
        > 0.9
    )
    assert (
        "does not apply" in cli("fit", tmp_path / "b.csv", "--out", tmp_path / "m", "--features", "dwt").err
    )


def test_piped_results_are_utf8_in_any_locale(tmp_path, monkeypatch, device):
    (tmp_path / "b.csv").write_text("1,a,1.0\n0,b,5.0\n")
    bags, y = planted(10, terms=1)
    torchmil.CitationKNN().fit([bag[:, :1] for bag in bags], y, terms=["опухоль"]).save(tmp_path / "m")
    pipe = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr("sys.stdout", pipe)
    main(["annotate", str(tmp_path / "m"), str(tmp_path / "b.csv"), "--device", str(device)])
    assert pipe.buffer.getvalue().decode().startswith("image,terms,опухоль")


@pytest.mark.parametrize(
    ("options", "affinity", "regions"),
    [
        ("", "features", 16),
        ("--affinity colour", "colour", 10),
        ("--affinity features --regions 5", "features", 5),
        ("--regions 12", "features", 12),
    ],
)
def test_the_options_choose_the_cut(cli, folder, tmp_path, options, affinity, regions):
    given = "--labels", folder / "labels.csv", "--size", 32, "--out", tmp_path / "m", *QUICK
    result = cli("fit", folder / "images", *given, *options.split())
    model = torchmil.load(tmp_path / "m")
    assert (model.segmenter.affinity, model.segmenter.regions) == (affinity, regions)
    assert result.status == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("annotate {model} {image} --full-size", "--full-size has no effect without --overlays"),
        ("annotate {model} {image} --seed 3", "--seed has no effect"),
        ("annotate {model} {image} --full-size --overlays o", None),
        ("annotate bags.model bags --batch-size 4", "--batch-size has no effect on bags"),
        ("annotate bags.model bags --slide-mpp 0.5", "--slide-mpp has no effect without a map"),
        (
            "evaluate bags.model bags --labels l.csv --slide-mpp 0.5",
            "--slide-mpp has no effect without --masks",
        ),
        ("suggest bags.model bags --slide-mpp 0.5", "--slide-mpp has no effect"),
    ],
)
def test_an_option_without_effect_gets_a_warning(
    cli, folder, model, arguments, message, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    bags, y = planted(10, terms=1)
    torchmil.CitationKNN().fit(bags, y, terms=["a"]).save("bags.model")
    (tmp_path / "bags").mkdir()
    np.save("bags/0.npy", bags[0] + 1)
    (tmp_path / "l.csv").write_text("image,terms\n0,a\n")
    result = cli(*arguments.format(model=model, image=folder / "images/m00.png").split())
    assert result.status == 0 and (message in result.err if message else "no effect" not in result.err)


def test_the_images_folders_can_be_named_when_masks_lie_beside_them(cli, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(folder / "masks", "data/masks")
    shutil.copytree(folder / "images", "data/train", ignore=shutil.ignore_patterns("m2*"))
    shutil.copytree(folder / "images", "data/test", ignore=shutil.ignore_patterns("m[01]*"))
    options = (
        "--labels",
        folder / "labels.csv",
        "--size",
        32,
        "--features",
        "dwt",
        "--learner",
        "linear-probe",
    )
    advised = (
        cli("compare", "data", *options).err.partition("own folders, as in ")[2].partition(";")[0].split()
    )
    assert (
        json.loads(cli("compare", *advised, *options, "--json").out)[0]["bootstrap"]["units"] == 10
    )  # patients
    assert "from 30 images" in cli("fit", *advised, *options).out
    model = torchmil.load("model.safetensors")
    np.testing.assert_allclose(
        model.predict_proba(advised), model.predict_proba(folder / "images"), atol=1e-4
    )


@pytest.mark.parametrize(
    ("header", "values", "options", "status", "said"),
    [
        ("months", [3.5, 12, 40.2, 7, 9, 18, 22, 61] + [3.5] * 4, "", 2, True),
        ("months", [3, 12, 40, 7, 9, 18, 22] * 2, "", 2, True),
        ("months", [3, 12, 40, 7, 9, 18, 22] * 2, "--task classes", 0, False),
        ("purity", [0.25, 0.5] * 4, "", 2, True),
        ("grade", [1, 2, 3] * 3, "", 0, False),
        ("class", list(range(8)) * 2, "", 0, False),
    ],
)
def test_measurements_do_not_become_classes_unsaid(cli, tmp_path, header, values, options, status, said):
    (tmp_path / "bags").mkdir()
    for i, bag in enumerate(planted(len(values))[0]):
        np.save(tmp_path / f"bags/s{i}.npy", bag)
    (tmp_path / "l.csv").write_text(
        f"image,{header}\n" + "".join(f"s{i},{v}\n" for i, v in enumerate(values))
    )
    labels = "--labels", tmp_path / "l.csv", "--label-column", header, *options.split()
    result = cli("fit", tmp_path / "bags", *labels, "--learner", "citation-knn", "--out", tmp_path / "m")
    assert (result.status, "different numbers" in result.err and "--task" in result.err) == (status, said)
