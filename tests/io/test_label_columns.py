"""Naming columns, joining tables, and the tables that could be read two ways."""

import json
import time

import numpy as np
import openpyxl
import pytest

from torchmil import InputError
from torchmil.io import read_labels
from torchmil.io.folders import match_names

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NAN = np.nan


@pytest.fixture
def read(tmp_path):
    def read(text, saved_as="utf-8", slides=None, **options):
        (tmp_path / "labels.csv").write_bytes(text.encode(saved_as))
        if slides:
            (tmp_path / "slides.csv").write_text(slides)
        return read_labels(tmp_path / "labels.csv", slides=slides and tmp_path / "slides.csv", **options)

    return read


def present(labels):
    return [[term for term, value in zip(labels.terms, row) if value == 1] for row in labels.matrix]


CLINICAL = "case_id,slide_id,subtype,is_female\np,s1,LUAD,1\np,s2,LUSC,1\nq,s3,LUAD,0\n"


def test_classes_beside_a_flag_need_the_column_named(read):
    with pytest.raises(InputError, match=r"'subtype'.*'is_female'.*`columns`"):
        read(CLINICAL)
    labels = read(CLINICAL, columns=["Subtype"])
    assert (labels.images, present(labels)) == (["s1", "s2", "s3"], [["LUAD"], ["LUSC"], ["LUAD"]])
    assert (labels.label_columns, labels.patient_columns()) == (["subtype"], ["case_id"])
    assert present(read(CLINICAL, columns=["is_female"])) == [["is_female"], ["is_female"], []]
    assert read(CLINICAL, columns=["is_female"], image_column="case_id").images == ["p", "q"]


@pytest.mark.parametrize("gap", ["", "NA", "n/a", "[Not Available]"])
def test_a_gap_is_unknown_among_classes(read, gap):
    text = f"slide,label\na,normal\nb,{gap}\nc,tumour\n"
    labels = read(text, columns=["label"])
    np.testing.assert_equal(
        labels.matrix_for(["normal", "tumour", "other"]), [[1, 0, 0], [NAN] * 3, [0, 1, 0]]
    )
    assert labels.terms == ["normal", "tumour"]
    np.testing.assert_equal(read(f"slide,x\na,1\nb,{gap}\nc,0\n", columns=["x"]).matrix, [[1], [NAN], [0]])
    if gap:
        np.testing.assert_equal(read(text).matrix, labels.matrix)
    else:
        with pytest.warns(UserWarning, match="unknown.*`columns`"):
            read(text)


def test_named_columns_keep_their_values_apart(read):
    labels = read("slide,ER,PR\na,pos,neg\nb,,pos\n", columns=["ER", "PR"])
    assert labels.terms == ["ER=pos", "PR=neg", "PR=pos"]
    np.testing.assert_equal(labels.matrix, [[1, 1, 0], [NAN, 0, 1]])
    assert present(read("slide,tissue\na,T\nb,N\n", columns=["tissue"])) == [["T"], ["N"]]
    assert present(read('{"a.jpg": ["sky"], "b.jpg": []}', columns=["terms"])) == [["sky"], []]
    assert read('{"a.jpg": ["sky"], "b.jpg": []}', columns=["terms"]).matrix.tolist() == [[1], [0]]


@pytest.mark.parametrize(
    ("text", "terms", "warning"),
    [
        (
            "image,diagnosis,target\na,cyst,0\nb,scar,1\na,cyst,0\n",
            [["cyst"], ["scar"]],
            "'diagnosis'.*'target'",
        ),
        ("image,label,checked\na,0,1\nb,1,1\n", [["0"], ["1"]], "'label'.*'checked'.*`columns`"),
        ("image,label,cap,cork\na,0,1,0\nb,1,0,0\n", [["cap"], ["label"]], "'label' is read as one term"),
        ("image,label,diagnosis\na,x1,cyst\nb,x2,scar\n", [["x1"], ["x2"]], "'label', not from 'diagnosis'"),
        ("image,label,present\na,0,1\nb,1,0\n", [["0"], ["1"]], "'label'.*'present'"),
        ("image,tag,diagnosis,ok\na,0,cyst,y\n", [["cyst"]], "'diagnosis'.*'tag'"),
        ("image,cow,site\na,1,0\nb,0,1\n", [["cow"], []], "'site'.*`columns`"),
        ("image,cow,camera\na,1,old\nb,0,new\n", [["cow"], []], "'camera'.*`columns`"),
        ("image,terms\na.jpg,cow\n# 2.jpg,sky\n", [["cow"]], "comments: '# 2.jpg'"),
        ("first,cow\nsecond,sky\n", [["sky"]], "line 1 is read as the header"),
        ("slide,tile,terms\na,b,cow\n", [["cow"]], "'slide', not from 'tile'.*`image_column`"),
    ],
)
def test_a_second_reading_is_named(read, text, terms, warning):
    with pytest.warns(UserWarning, match=warning):
        assert present(read(text)) == terms


@pytest.mark.parametrize(
    ("text", "terms"),
    [
        ("image,label,notes\na,0,\nb,1,\n", [["0"], ["1"]]),
        ("image;label\na;1,0\nb;2,0\n", [["1"], ["2"]]),
        ("image,label\na,2.0\nb,2\nc,3\n", [["2"], ["2"], ["3"]]),
        ("07,cow\n08,sky\n", [["cow"], ["sky"]]),
        ("image,terms\n./# 2.jpg,sky\n", [["sky"]]),
        ("image,terms\na,山\uff1b水\nb,山、水\n", [["山", "水"]] * 2),
        ("image,terms\na,k\u0131r\nb,KIR\nc,İz\nd,iz\n", [["k\u0131r"], ["k\u0131r"], ["iz"], ["iz"]]),
        ("image,terms\na,Buße\nb,Busse\n", [["Buße"], ["Busse"]]),
        ("image,terms\na,Straße\nb,STRASSE\n", [["Straße"]] * 2),
        ("image,cow\na,ИСТИНА\nb,ЛОЖЬ\n", [["cow"], []]),
        ('{"a.jpg": ["cow"], "a.jpg": ["sky"]}', [["cow", "sky"]]),
        ("image,terms\na.jpg,небо\nb.jpg,NA;небо", [["небо"], ["NA", "небо"]]),
    ],
)
def test_ordinary_tables_are_read_without_a_word(read, text, terms):
    assert present(read(text)) == terms


def test_text_that_is_not_unicode_shows_a_word_and_takes_an_encoding(read):
    text = "image,terms\na.jpg,лес\n"
    with pytest.warns(UserWarning, match="'ëåñ'.*`encoding`"):
        read(text, "cp1251")
    assert read(text, "cp1251", encoding="cp1251").terms == ["лес"]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLINICAL, {"columns": ["grade"]}, "no column 'grade' for `columns`.*'subtype'"),
        (CLINICAL, {"image_column": "file"}, "no column 'file' for `image_column`"),
        (CLINICAL, {"columns": ["subtype"], "image_column": "subtype"}, "both the images and their terms"),
        (CLINICAL, {"sheet": "one"}, "`sheet` does not apply"),
        (CLINICAL, {"encoding": "klingon"}, "'klingon' is unknown"),
        ("image,terms\na,é\n", {"encoding": "ascii"}, "not text in ascii"),
        ("image,terms\na,NA\n", {"columns": ["terms"]}, "has no terms"),
        ('{"image": "a", "terms": ["x"], "terms": ["y"]}', {}, "'terms' has two values"),
        ("patient,label\np,x\n", {"slides": "who,file\np,a.h5\n"}, "share no column"),
        ("patient,label\np,x\n", {"slides": "patient,file\nq,a.h5\n"}, "write them alike"),
        ("patient,label\np,x\nq,y\n", {"slides": "patient,file\np,a.h5\nq,a.h5\n"}, "both 'p' and 'q'"),
        ("patient,site,label\np,A,x\n", {"slides": "patient,site,file\np,B,a.h5\n"}, "`join_on="),
    ],
)
def test_an_option_that_does_not_fit_is_refused(read, text, options, message):
    with pytest.raises(InputError, match=message):
        read(text, **options)


def test_each_slide_gets_its_patients_row(read):
    patients = "Patient,site,status\np,A,high\nq,A,low\nr,B,low\n"
    slides = "patient,site,scan\nq,X,c\np,X,a\np,X,b\nz,X,d\n"
    with pytest.warns(UserWarning) as caught:
        labels = read(patients, slides=slides, columns=["status"], join_on="patient", image_column="scan")
    assert [str(warning.message)[-3:] for warning in caught] == ["'d'", "'r'"]
    assert (labels.images, present(labels)) == (["c", "a", "b"], [["low"], ["high"], ["high"]])
    assert labels.column("patient") == ["q", "p", "p"]


def test_merged_cells_and_a_second_sheet(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "labels.xlsx"
    for row in (["Study"], ["image", "label"], ["a", "cyst"], ["b"], ["c", "scar"]):
        book.active.append(row)
    book.active.merge_cells("A1:B1")
    book.active.merge_cells("B3:B4")
    other = book.create_sheet("Test")
    for row in (["image", "label"], ["z", "mole"]):
        other.append(row)
    book.save(path)
    with pytest.warns(UserWarning, match="not 'Test'.*`sheet`"):
        assert present(read_labels(path)) == [["cyst"], ["cyst"], ["scar"]]
    assert read_labels(path, sheet="test").images == ["z"]
    with pytest.raises(InputError, match="`sheet` takes 'Sheet', 'Test'"):
        read_labels(path, sheet="Train")


@pytest.mark.parametrize(
    ("names", "advice"),
    [(["a"], "masks.*own folder"), (["images/a", "b"], "`skip_missing`"), (["b"], "`image_column`")],
)
def test_a_name_without_its_one_file_says_what_to_do(names, advice):
    with pytest.raises(InputError, match=advice):
        match_names(names, ["images/a.png", "masks/a.png"], "data", "labels.csv")


def test_many_names_and_many_columns_take_linear_time(read):
    start, count = time.process_time(), 20_000
    files = [f"s{i}/tile.png" for i in range(count)]
    assert match_names([f"images/{name}" for name in files], files, "", "") == list(range(count))
    header = ",".join(f"t{i}" for i in range(count))
    assert read(f"image,{header}\na.jpg{',1' * count}\n").matrix.sum() == count
    with pytest.raises(InputError, match="over the limit"):
        read("\n".join(json.dumps({"image": "a", f"t{i}": 1}) for i in range(count)))
    assert time.process_time() - start < 6  # with the square of the count, it is minutes
