"""Tables as portals, statisticians and labelling tools write them."""

import json

import numpy as np
import pytest

from torchmil import Annotator, Bags, InputError
from torchmil.io import read_labels


@pytest.fixture
def read(tmp_path):
    def run(text, name="table.csv", **options):
        (tmp_path / name).write_text(text)
        return read_labels(tmp_path / name, **options)

    return run


def terms_of(labels):
    return [[term for term, mark in zip(labels.terms, row) if mark == 1] for row in labels.matrix]


@pytest.mark.parametrize("word", ["Not Reported", "Unknown", "[Not Available]", "'--", "not_reported", "N/A"])
def test_one_list_of_words_is_missing_in_every_column(read, word):
    text = f"image,race,age,grade,days,dead\na,x,50,G1,9,1\nb,y,60,G2,8,0\nc{f',{word}' * 5}\n"
    for options in (
        {"columns": ["race"]},
        {"columns": ["dead"]},
        {"columns": ["age"], "task": "regression"},
        {"columns": ["grade"], "task": "ordinal"},
        {"time_column": "days", "event_column": "dead"},
    ):
        assert np.isnan(read(text, **options).matrix).all(1).tolist() == [False, False, True]


@pytest.mark.parametrize("header", ["CNSR", "os_censored", "Censor"])
def test_a_column_of_the_censored_never_reverses_the_risk(read, header):
    text = f"USUBJID,AVAL,{header}\na,100,0\nb,900,1\n"
    assert read(text, time_column="AVAL", censored_column=header).matrix.tolist() == [[100, 1], [900, 0]]
    with pytest.raises(InputError, match="`censored_column`"):
        read(text, time_column="AVAL", event_column=header)


def test_cbioportals_descriptions_are_no_patients(read):
    text = (
        "#Patient Identifier\tStatus\n#To identify\tOverall survival\n#STRING\tSTRING\n#1\t1\n"
        "PATIENT_ID\tOS_STATUS\nP-1\t1:DECEASED\nP-2\t0:LIVING\n"
    )
    labels = read(text, "data_clinical_patient.txt", columns=["OS_STATUS"])
    assert labels.images == ["P-1", "P-2"] and terms_of(labels) == [["1:DECEASED"], ["0:LIVING"]]


def test_a_row_of_sums_is_left_out(read):
    with pytest.warns(UserWarning, match="line 4 sums up"):
        labels = read("image,cat,dog\na,1,0\nb,1,1\nTotal,2,1\n")
    assert terms_of(labels) == [["cat"], ["cat", "dog"]]


def test_a_point_among_days_is_not_read_as_decimals(read):
    with pytest.raises(InputError, match="decimals or thousands"):
        read("id;days;dead\na;1.204;1\nb;365;0\n", time_column="days", event_column="dead")
    labels = read("id,purity\na,1.204\nb,0.365\n", task="regression")
    assert labels.matrix[:, 0].tolist() == pytest.approx([1.204, 0.365])


def test_coco_gives_each_image_its_categories(read):
    content = {
        "images": [{"id": number, "file_name": f"{number}.jpg"} for number in (7, 8, 9)],
        "annotations": [
            {"image_id": 7, "category_id": 1},
            *({"image_id": 9, "category_id": i} for i in (1, 2, 2)),
        ],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "hot dog"}],
    }
    labels = read(json.dumps(content), "instances.json")
    assert labels.images == ["7.jpg", "8.jpg", "9.jpg"]
    assert terms_of(labels) == [["cat"], [], ["cat", "hot dog"]]


def test_a_cell_of_json_holds_its_choices(read):
    labels = read('image,choice\na.jpg,"{""choices"": [""cat"", ""dog""]}"\nb.jpg,cat\n')
    assert terms_of(labels) == [["cat", "dog"], ["cat"]]


@pytest.mark.parametrize(
    ("text", "terms"),
    [
        ("image,term,present\na,cat,1\na,dog,0\nb,cat,0\nb,dog,1\n", [["cat"], ["dog"]]),
        ("image,term,absent\na,cat,0\na,dog,1\nb,cat,1\nb,dog,0\n", [["cat"], ["dog"]]),
        ("image,label,target\na,tumour,1\nb,normal,0\n", [["tumour"], ["normal"]]),
        ('image,diagnosis\na,"Carcinoma, NOS"\nb,Adenoma\n', [["Carcinoma, NOS"], ["Adenoma"]]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*the terms are read from")
def test_the_header_settles_what_a_row_says(read, text, terms):
    assert terms_of(read(text)) == terms


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("image,tags\na,haze primary\nb,primary\nc,haze\nd,primary water\ne,water\n", "spaces between"),
        ("image,term,flag\na,cat,1\na,dog,0\nb,cat,0\nb,dog,1\n", "present or absent"),
        ("image;label\na;1,5\nb;2,5\n", "may be one value"),
        ('image,label\na,"{""x"": 3}"\n', "JSON of an unknown layout"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


def test_measurements_need_a_task(read):
    labels = read("image,purity\n" + "".join(f"{i},0.{i % 4 + 1}5\n" for i in range(12)), columns=["purity"])
    with pytest.raises(InputError, match=r"`task='regression'` .* `task='ordinal'`"):
        Annotator().fit(Bags([np.ones((1, 2))] * 12), labels)
