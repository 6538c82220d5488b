"""Extraction to shards, and whatever runs as separate processes."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import torchmil
from torchmil.io import read_bags

OPTIONS = ("--features", "dwt")
TRAIN = Path(__file__).parents[2] / "scripts" / "train.py"


@pytest.fixture(scope="module")
def many(tmp_path_factory, mosaics):
    """Enough small images for several shards, and for two blocks of annotations."""
    root = tmp_path_factory.mktemp("many")
    for i in range(200):
        Image.fromarray(mosaics.images[i % 30][i // 30 :: 12, ::12]).save(root / f"{i:03}.png")
    return root


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_same_bags(found, expected):
    assert contents(found).keys() == contents(expected).keys()
    a, b = read_bags(found)[0], read_bags(expected)[0]
    assert a.names == b.names
    # Another number of threads changes the rounding, which may flip a near-tie in a cut.
    assert np.mean([x.shape == y.shape and torch.allclose(x, y, atol=1e-3) for x, y in zip(a, b)]) > 0.95


def test_shards_stand_in_for_their_images(cli, folder, annotator, tmp_path):
    bags, labels = tmp_path / "bags", ("--labels", folder / "labels.csv")
    assert cli("extract", folder / "images", "--out", bags, *OPTIONS).status == 0
    assert cli("fit", bags, *labels, "--learner", "citation-knn", "--out", tmp_path / "m").status == 0
    found = torchmil.load(tmp_path / "m").predict_proba(folder / "images")
    np.testing.assert_allclose(found, annotator.predict_proba(folder / "images"), atol=1e-4)
    masks = ("--masks", folder / "masks", "--mask-values", folder / "values.csv")
    stored, fresh = (
        json.loads(cli("evaluate", tmp_path / "m", given, *labels, *masks, "--json").out)
        for given in (bags, folder / "images")
    )
    assert (stored["map"], stored["top_region_purity"]) == (fresh["map"], fresh["top_region_purity"])
    # A model that was fitted on shards has no head, so the images only refine its borders.
    assert stored["miou"] == pytest.approx(fresh["miou"], abs=0.03)
    assert "citation-knn" in cli("compare", bags, *labels, "--learner", "citation-knn").out


def test_changes_are_noticed_and_configurations_never_mix(cli, many, model, tmp_path):
    images, bags = shutil.copytree(many, tmp_path / "images"), tmp_path / "bags"
    options = ("--features", "size", "--regions", "2")
    cli("extract", images, "--out", bags, *options)
    before = contents(bags)
    assert len(before) > 4 and "0 extracted now" in cli("extract", images, "--out", bags, *options).out
    refused = cli("extract", images, "--out", bags, *OPTIONS)
    assert refused.status == 2 and "--features, --segmenter" in refused.err and contents(bags) == before
    assert "another segmenter" in cli("annotate", model, bags).err

    Image.new("RGB", (16, 12)).save(images / "000.png")
    (images / "199.png").unlink()
    cli("extract", images, "--out", bags, *options)
    after = read_bags(bags)[0]
    assert (len(after), after[0].tolist(), len(contents(bags).keys() - before.keys())) == (199, [[1.0]], 2)

    shard = next(bags.glob("shard-*"))
    shard.write_bytes(shard.read_bytes()[:-5])
    assert "truncated" in cli("compare", bags, "--labels", write_labels(tmp_path, after.names)).err
    cli("extract", images, "--out", bags, *options)
    assert torch.equal(read_bags(bags)[0].instances, after.instances)


def test_an_image_that_failed_extraction_is_left_out_of_fitting(cli, folder, tmp_path):
    images, bags = shutil.copytree(folder / "images", tmp_path / "images"), tmp_path / "bags"
    (images / "m03.png").write_bytes(b"")
    assert cli("extract", images, "--out", bags, *OPTIONS).status == 2
    options = ("--labels", folder / "labels.csv", "--learner", "citation-knn", "--out", tmp_path / "m")
    fitted = cli("fit", bags, *options)
    assert (
        fitted.status == 2
        and "'m03.png' could not be extracted" in fitted.err
        and "from 29 bags" in fitted.out
    )
    with pytest.raises(torchmil.InputError, match="the encoder 'dwt', not 'lbp'"):
        torchmil.Annotator(features="lbp").fit(bags, folder / "labels.csv")


def write_labels(folder, names):
    (folder / "l.csv").write_text(
        "image,terms\n" + "".join(f"{name},t{i % 2}\n" for i, name in enumerate(names))
    )
    return folder / "l.csv"


def test_a_killed_extraction_resumes_to_the_same_result(cli, many, tmp_path, device):
    killed = tmp_path / "killed"
    process = subprocess.Popen(
        [
            sys.executable,
            "-m",
            "torchmil",
            "extract",
            many,
            "--out",
            killed,
            "--device",
            str(device),
            *OPTIONS,
        ]
    )
    while not list(killed.glob("shard-*")) and process.poll() is None:
        time.sleep(0.002)
    process.kill()
    process.wait()
    with pytest.raises(torchmil.InputError, match="unfinished"):
        read_bags(killed)
    (killed / ".shard-0.1234.partial").write_text("half a shard")
    assert " 0 already there" not in cli("extract", many, "--out", killed, *OPTIONS).out
    cli("extract", many, "--out", tmp_path / "whole", *OPTIONS)
    assert_same_bags(killed, tmp_path / "whole")


def test_two_ranks_extract_and_annotate_as_one_process_does(cli, torchrun, many, model, tmp_path, device):
    on = ("--device", device.type)
    assert (
        torchrun("-m", "torchmil", "extract", many, "--out", tmp_path / "two", *OPTIONS, *on).count(
            "holds 200 bags"
        )
        == 1
    )
    cli("extract", many, "--out", tmp_path / "one", *OPTIONS)
    assert_same_bags(tmp_path / "two", tmp_path / "one")
    two = torchrun("-m", "torchmil", "annotate", model, many, *on).splitlines()
    one = cli("annotate", model, many).out.splitlines()
    assert (
        len(two) == 201 and np.mean([a.split(",")[:2] == b.split(",")[:2] for a, b in zip(one, two)]) > 0.95
    )


def test_training_on_two_ranks_learns_and_resumes(torchrun, folder, tmp_path, device):
    common = [
        folder / "images",
        "--labels",
        folder / "labels.csv",
        "--size",
        48,
        "--learner",
        "linear-probe",
        "--batch-size",
        5,
        "--workers",
        0,
    ]
    ranks = "cuda" if device.type == "cuda" and torch.cuda.device_count() > 1 else "cpu"
    first = torchrun(TRAIN, *common, "--checkpoint", tmp_path / "c.pt", "--epochs", 3, "--device", ranks)
    losses = [float(line.split()[-1]) for line in first.splitlines() if line.startswith("epoch")]
    assert len(losses) == 3 and losses[-1] < losses[0]
    before = torch.load(tmp_path / "c.pt", weights_only=True, map_location="cpu")

    import train

    train.main(
        [*map(str, common), "--checkpoint", str(tmp_path / "c.pt"), "--epochs", "4", "--device", str(device)]
    )
    after = torch.load(tmp_path / "c.pt", weights_only=True, map_location="cpu")
    name = next(key for key in after["model"] if key.startswith("features"))
    change = (after["model"][name] - before["model"][name]).abs().max()
    assert (before["epoch"], after["epoch"]) == (3, 4) and 0 < change < 0.05
    model = torchmil.load(tmp_path / "c.model.safetensors", "cpu")
    assert torch.equal(
        model.extractor_.features.state_dict()[name.removeprefix("features.")], after["model"][name]
    )
    assert model.score(folder / "images", folder / "labels.csv") > 0.7  # guessing gives about 0.4
