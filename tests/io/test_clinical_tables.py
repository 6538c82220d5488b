"""Tables as CAMELYON16 and the GDC publish them."""

import numpy as np
import pytest

import torchmil
from torchmil import Bags, InputError
from torchmil.inputs import skip_missing
from torchmil.io import read_labels, read_slides

DIAGNOSES = ["Infiltrating duct carcinoma, NOS", "Lobular carcinoma, NOS"]


@pytest.fixture
def table(tmp_path):
    def write(text, name="table.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


@pytest.mark.parametrize("suffix", ["", ".tif"])
@pytest.mark.parametrize("columns", [None, "Tumor", "Normal"])
def test_a_table_without_a_header_loses_no_row(table, suffix, columns):
    rows = [
        "test_9{},Tumor,IDC,Macro",
        "test_10{},Normal,None,None",
        "test_11{},Tumor,ILC,Micro",
        "test_12{},Normal,None,None",
    ]
    with pytest.raises(InputError, match="has no header"):
        read_labels(table("\n".join(rows).replace("{}", suffix)), columns=columns)


def test_a_first_row_that_may_be_data_is_named(table):
    with pytest.warns(UserWarning, match="line 1 is read as the header.*add a header"):
        read_labels(table("oak,tree,big\nfir,tree,small\ncow,beast,big\n"), columns="tree")


@pytest.mark.parametrize("header", ["specimen,dx", "barcode,outcome", "Export of May\nbarcode,outcome"])
def test_rows_without_a_file_neither_become_the_header_nor_leave_their_classes(table, header):
    path = table(f"{header}\npending,rare\nlost,tumour\na.npy,tumour\nb.npy,normal\n")
    bags = Bags([np.ones((1, 2))] * 2, names=["a.npy", "b.npy"])
    with pytest.warns(UserWarning, match="left out 2 of 4 rows"):
        labels = skip_missing(bags, read_labels(path))
    assert (labels.terms, labels.matrix.tolist()) == (["normal", "tumour"], [[0, 1], [1, 0]])


def test_a_cell_that_lists_other_classes_is_not_one_class(table):
    labels = read_labels(table('image,label\na,sky\nb,cow\nc,"sky,cow"\n'), task="classes")
    assert labels.terms == ["cow", "sky"]


def test_the_gdcs_two_downloads_are_joined_and_its_diagnoses_stay_whole(cli, table, tmp_path):
    (tmp_path / "features").mkdir()
    clinical = "case_id\tcase_submitter_id\tprimary_diagnosis\n"
    sheet = "File ID\tFile Name\tCase ID\n"
    for i in range(12):
        np.save(
            tmp_path / f"features/P{i}-DX1.npy", np.random.default_rng(i).normal(3 * (i % 2), size=(4, 3))
        )
        clinical += f"uuid{i}\tP{i}\t{DIAGNOSES[i % 2]}\n" * 2
        sheet += f"file{i}\tP{i}-DX1.svs\tP{i}\n"
    inputs = tmp_path / "features", "--labels", table(clinical, "c.tsv"), "--slides", table(sheet, "s.tsv")
    inputs += "--label-column", "primary_diagnosis"
    fit = "--learner", "linear-probe", "--out", tmp_path / "m"
    assert "--join-on 'case_submitter_id=Case ID'" in cli("fit", *inputs, *fit).err
    inputs += "--join-on", "case_submitter_id=Case ID"
    cli("fit", *inputs, *fit)
    assert torchmil.load(tmp_path / "m").terms_ == DIAGNOSES
    assert '"accuracy": 1.0' in cli("evaluate", tmp_path / "m", *inputs, "--json").out


def test_a_slide_table_without_files_is_named(table):
    with pytest.warns(UserWarning, match="no column of files, so 'PATIENT'.*`image_column`"):
        read_slides(table("PATIENT\np1\np2\n"))
