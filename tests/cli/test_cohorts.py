"""Patient tables, missing files and one bag per patient."""

import numpy as np
import pytest
import torch
from PIL import Image

from torchmil import Annotator, Bags, InputError, Labels, LinearProbe
from torchmil.cli import main
from torchmil.cli.opening import open_labelled, open_unlabelled
from torchmil.cli.options import InputOptions
from torchmil.core.errors import reraise
from torchmil.inputs import bag_by

FIT = "fit slides --labels patients.csv --slides slides.csv --label-column status --learner linear-probe"


@pytest.fixture
def cohort(tmp_path, monkeypatch):
    """Six patients with two slides each. Slide i has i + 1 instances that all hold i."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "slides").mkdir()
    for i in range(12):
        np.save(f"slides/s{i:02}.npy", np.full((i + 1, 3), i, dtype=np.float32))
    rows = "".join(f"p{i},{status},{i % 2}\n" for i, status in enumerate(["low"] * 3 + ["high"] * 2 + ["NA"]))
    (tmp_path / "patients.csv").write_text(f"patient,status,smoker\n{rows}")
    (tmp_path / "slides.csv").write_text("patient,file\n" + "".join(f"p{i % 6},s{i:02}\n" for i in range(12)))
    return tmp_path


def patients_of(cohort):
    patients = {"slides": cohort / "slides.csv", "bag_by": "patient"}
    options = InputOptions([cohort / "slides"], cohort / "patients.csv", ["status"], **patients)
    return open_labelled(options, "auto")


def test_a_patients_bag_holds_the_instances_of_all_their_slides(cohort):
    inputs, labels = patients_of(cohort)
    bags = inputs.gather(range(6), reraise).bags
    assert bags.names == labels.images == [f"p{i}" for i in range(6)]
    assert bags[1][:, 0].tolist() == [1] * 2 + [7] * 8
    np.testing.assert_equal(labels.matrix_for(["high"])[:, 0], [0, 0, 0, 1, 1, np.nan])


def test_a_patient_with_an_unreadable_slide_is_reported_and_left_out(cohort):
    (cohort / "slides/s07.npy").write_bytes(b"broken")
    failed = {}
    assert patients_of(cohort)[0].gather(range(6), failed.__setitem__).positions == [0, 2, 3, 4, 5]
    assert list(failed) == [1] and "s07.npy" in str(failed[1])


def test_slides_that_differ_give_their_patient_every_term():
    bags = Bags([torch.full((1, 2), float(i)) for i in range(3)])
    labels = Labels(["0", "1", "2"], ["a", "b"], [[1, 0], [0, 0], [0, 1]], {"who": ["p", "q", "p"]})
    with pytest.warns(UserWarning, match="'p' differ"):
        inputs, merged = bag_by(bags, labels, "who")
    assert merged.matrix.tolist() == [[1, 1], [0, 0]]
    assert inputs.gather([0], reraise).bags[0][:, 0].tolist() == [0, 2]


def test_images_merge_into_patients(tmp_path):
    for i in range(8):
        Image.new("RGB", (16, 16), (250 * (i % 2), 5 * i, 0)).save(tmp_path / f"{i}.png")
    labels = Labels.from_terms(["dark", "red"] * 4, [f"{i}.png" for i in range(8)])
    labels.columns["who"] = list("abcdabcd")
    patients, labels = bag_by(tmp_path, labels, "who")
    model = Annotator(features="dwt", learner=LinearProbe(), device="cpu").fit(patients, labels)
    found = {result.name: result.terms for result in model.annotate(patients)}
    assert found == {"a": ["dark"], "b": ["red"], "c": ["dark"], "d": ["red"]}


def test_fit_says_what_it_read_and_that_patients_stay_whole(cohort, capsys):
    main(FIT.split())
    out, err = capsys.readouterr()
    assert "12 bags from the column 'status': 'high' 4, 'low' 6; unknown for 2" in err
    assert "each 'patient' stays whole" in err and "Task: classes" in out
    main(f"{FIT} --bag-by patient --task terms".split())
    out, err = capsys.readouterr()
    assert "'high' 2, 'low' 3" in err and "--groups" not in err and "Task: terms" in out


def test_rows_without_a_file_stop_fit_unless_they_are_skipped(cohort, capsys):
    (cohort / "slides/s00.npy").unlink()
    with pytest.raises(SystemExit):
        main(FIT.split())
    assert "--skip-missing" in capsys.readouterr().err
    main(f"{FIT} --skip-missing --groups patient".split())
    err = capsys.readouterr().err
    assert "left out 1 of 12 rows" in err and "'low' 5" in err and "--groups" not in err


def test_a_slide_table_alone_gives_the_patients_to_annotate(cohort):
    np.save("slides/stray.npy", np.ones((1, 3), dtype=np.float32))
    with pytest.warns(UserWarning, match="no row for 1 .*stray"):
        inputs = open_unlabelled(
            InputOptions([cohort / "slides"], slides=cohort / "slides.csv", bag_by="patient")
        )
    assert (inputs.names[2], inputs.members[2]) == ("p2", [2, 8])
    with pytest.raises(InputError, match="--bag-by needs --slides"):
        open_unlabelled(InputOptions([cohort / "slides"], bag_by="patient"))
