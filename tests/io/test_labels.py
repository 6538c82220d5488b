import numpy as np
import openpyxl
import pytest

from torchmil import InputError
from torchmil.io import read_labels
from torchmil.io.folders import match_names

CLEAN = "image,terms\na.jpg,café;NA\nb.jpg,NA\nc.jpg,\n"
SAME = {
    "clean": CLEAN,
    "bars": CLEAN.replace(";", " | "),
    "quoted commas": CLEAN.replace("café;NA", '"café, NA"'),
    "long": "file,label\na.jpg,café\na.jpg,NA\nb.jpg,NA\nc.jpg,\n",
    "0/1": "image,café,NA\na.jpg,1,1\nb.jpg,0,1.0\nc.jpg,0,0\n",
    "number formats": "image;café;NA\na.jpg;1,00;1.0E+00\nb.jpg;0,00;+1\nc.jpg;-0;0.000\n",
    "pasted": f"```csv\n{CLEAN}```\n",
    "yes/no": "image;café;NA\na.jpg;Yes;TRUE\nb.jpg;no;yes\nc.jpg;false;No\n",
    "marks": "image\tcafé\tNA\na.jpg\tx\tX\nb.jpg\t\tx\nc.jpg\n",
    "semicolons": 'image;terms\na.jpg;"café;NA"\nb.jpg;NA\nc.jpg;\n',
    "no header": CLEAN.partition("\n")[2],
    "untidy": "Our labels, 2024\n\n IMAGE , Terms \r\n\r\n a.jpg , café ; NA;\r\n,\r\nb.jpg,NA ; na\r\nc.jpg\r\n",
    "other columns": ",patient_id,Image Name,age,tags\n0,p1,a.jpg,50,café;NA\n1,p1,b.jpg,1,NA\n2,p2,c.jpg,3,\n",
    "wide with others": ",image,patient,café,NA\n0,a.jpg,1,1,1\n1,b.jpg,0,0,1\n2,c.jpg,1,0,0\n",
    "excel's hint": "sep=;\nimage;terms\na.jpg;café|NA\nb.jpg;NA\nc.jpg;\n",
    "pandas lists": "image,terms\na.jpg,\"['café', 'NA']\"\nb.jpg,['NA']\nc.jpg,[]\n",
    "tuples": "image,terms\na.jpg,\"('café', 'NA')\"\nb.jpg,\"('NA',)\"\nc.jpg,()\n",
    "long with marks": "image,term,label\na.jpg,café,1\na.jpg,NA,1\nb.jpg,café,0\nb.jpg,NA,1\nc.jpg,café,0\nc.jpg,NA,0\n",
    "wide with sex": "image,sex,café,NA\na.jpg,F,1,1\nb.jpg,F,0,1\nc.jpg,F,0,0\n",
    "columns.json": '{"image": ["a.jpg", "b.jpg", "c.jpg"], "terms": [["café", "NA"], ["NA"], []]}',
    "mapping.json": '{"a.jpg": ["café", "NA"], "b.jpg": "NA", "c.jpg": []}',
    "records.json": '[{"image": "a.jpg", "terms": ["café", "NA"]}, {"image": "b.jpg", "terms": ["NA"]}, {"image": "c.jpg"}]',
    "lines.jsonl": '{"file": "a.jpg", "tags": "café;NA"}\n\n{"file": "b.jpg", "tags": "NA"}\n{"file": "c.jpg", "tags": null}\n',
}


def assert_clean(labels):
    assert (labels.images, labels.terms) == (["a.jpg", "b.jpg", "c.jpg"], ["café", "NA"])
    assert labels.matrix.tolist() == [[1, 1], [0, 1], [0, 0]]


@pytest.fixture
def table(tmp_path):
    def read(text, name="labels.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_labels(tmp_path / name)

    return read


@pytest.mark.parametrize("layout", SAME)
def test_layouts_give_the_same_labels(table, layout):
    assert_clean(table(SAME[layout].replace("; na", "; NA"), layout if "." in layout else "labels.csv"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_encodings_give_the_same_labels(table, encoding):
    assert_clean(table(CLEAN, encoding=encoding))


def test_a_spreadsheet_gives_the_same_labels(tmp_path):
    book = openpyxl.Workbook()
    for row in (
        ["Study 4"],
        [],
        ["Image", "café", "NA"],
        ["a.jpg", 1, True],
        ["b.jpg", 0.0, True],
        ["c.jpg", 0, False],
    ):
        book.active.append(row)
    book.save(tmp_path / "labels.xlsx")
    assert_clean(read_labels(tmp_path / "labels.xlsx"))


def test_class_folders_are_labels(tmp_path):
    for name in ("cat/1.jpg", "dog/old/1.jpg"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    labels = read_labels(tmp_path)
    assert (labels.images, labels.terms, labels.matrix.tolist()) == (
        ["cat/1.jpg", "dog/old/1.jpg"],
        ["cat", "dog"],
        [[1, 0], [0, 1]],
    )


def test_a_blank_is_unknown_only_beside_explicit_zeros(table):
    np.testing.assert_equal(table("image,a,b\nx,1,\ny,0,1\n").matrix, [[1, np.nan], [0, 1]])
    np.testing.assert_equal(table("image,a,b\nx,1,\ny,?,1\n").matrix, [[1, 0], [np.nan, 1]])


def test_a_term_without_a_column_is_unknown_beside_explicit_zeros(table):
    np.testing.assert_equal(table("image,a\nx,1\ny,0\n").select([0]).matrix_for(["b", "A"]), [[np.nan, 1]])
    assert table("image,terms\nx,a\n").matrix_for(["b", "A"]).tolist() == [[0, 1]]


def test_marks_beside_a_column_of_terms_get_a_warning(table):
    with pytest.warns(UserWarning, match="from 'diagnosis', not from the marks in 'target'"):
        assert table("image,target,diagnosis\nx.jpg,1,LUAD\ny.jpg,0,normal\n").terms == ["LUAD", "normal"]


def test_text_stays_text_and_spellings_merge(table):
    labels = table("image,terms,Patient\n007,None;Blue  Sky,p\n008,blue sky,p\n1e3,BLUE SKY;blue sky,q\n")
    assert (labels.images, labels.terms) == (["007", "008", "1e3"], ["blue sky", "None"])
    assert labels.column("patient") == ["p", "p", "q"]
    assert table("image,subtype,notes\na.jpg,acinar,\nb.jpg,solid,\n").terms == ["acinar", "solid"]
    assert table("image,label\na,0\nb,1\nc,2\n").terms == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,terms\na.jpg,sky\nb.jpg,sky,cow\n", "line 3: 3 cells"),
        ('image,terms\na.jpg,"sky\nb.jpg,cow\n', "line 2: broken quotes"),
        ("image,a,b\nx.jpg,1,0\ny.jpg,2,1\nz.jpg,0,1\n", "line 3: '2' in the column 'a'"),
        ("image,a\nx.jpg,1\nx.jpg,0\n", "line 3: contradicts"),
        ("image,a,A\nx.jpg,1,0\n", "twice"),
        ("image,terms\na.jpg,sky\n,cow\n", "line 3: the image's name is missing"),
        ("image,colour,shape\na.jpg,red,round\n", "no terms"),
        ('{"a.jpg": ["sky"],\n "b.jpg": }', "line 2: not valid JSON"),
        ('{"image": "a.jpg", "labels": [0, 1, 0]}', "line 1: a list of 0 and 1"),
        ("image,terms\n", "no rows"),
        ("", "empty"),
        ("image" + ",a" * 200_000, "over the limit"),
    ],
    ids=lambda value: value[:24],
)
def test_an_ambiguous_table_names_the_file_the_line_and_the_cause(table, text, message):
    with pytest.raises(InputError, match=rf"labels\.csv.*{message}"):
        table(text)


def test_a_huge_table_is_refused_by_its_size(tmp_path):
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(2**31)
    with pytest.raises(InputError, match="over the limit of 256 MiB"):
        read_labels(tmp_path / "big.csv")


FILES = ["007.jpg", "a/x.png", "b/x.png", "b/é.v2.TIF", "y.jpg", "y.png"]


@pytest.mark.parametrize(
    ("name", "position"),
    [("007", 0), ("7", 0), ("a\\x", 1), ("C:\\data\\B\\X.PNG", 2), ("e\u0301.v2", 3), ("./y.png", 5)],
)
def test_names_find_their_file(name, position):
    assert match_names([name], FILES, "images", "labels.csv") == [position]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["x.png"], "'a/x.png', 'b/x.png'"),
        (["y"], "'y.jpg', 'y.png'"),
        (["q", "c/x.png"], "'q', 'c/x.png'"),
        (["7", "007"], "both mean"),
    ],
)
def test_a_name_that_fits_two_files_or_none_lists_them(names, message):
    with pytest.raises(InputError, match=message):
        match_names(names, FILES, "images", "labels.csv")
