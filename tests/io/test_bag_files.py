import h5py
import numpy as np
import pytest
import torch
from scipy.io import savemat
from scipy.sparse import csc_matrix

from torchmil import InputError
from torchmil.io import read_bags

HEADER = "% a comment\n@relation r\n@attribute id {p,'q q'}\n@attribute bag relational\n@attribute 'f 1' numeric\n@attribute f2 REAL\n@end bag\n"
ARFF = HEADER + "@attribute class {0,1}\n@DATA\np,\"1,2,\\n3,4\",1,{2}\n'q q', '5,6' ,0\n"
X = np.array([[1.0, 2], [3, 4], [5, 6]])


def write(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    return tmp_path / name


def assert_two_bags(bags, targets, terms):
    assert (bags.instances.tolist(), bags.sizes.tolist(), targets.tolist(), len(terms)) == (
        X.tolist(),
        [2, 1],
        [[1], [0]],
        1,
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.arff", ARFF),
        ("a.data", "MUSK-1,1_1,1,2,1.\nMUSK-1,1_2,3,4,1.\nNON-2,2_1,5,6,0.\n"),
        ("a.csv", "1,7,1,2\n-1,8,5,6\n1,7,3,4\n"),
        ("a.csv", "Bag;f1;f2;Label\r\np;1;2;0\r\np;3;4;1\r\n\r\nq;5;6;0\r\n"),
    ],
)
def test_text_formats_hold_the_same_bags(tmp_path, name, text):
    assert_two_bags(*read_bags(write(tmp_path, name, text)))


def test_matlab_layouts(tmp_path):
    savemat(
        tmp_path / "a.mat",
        {"features": csc_matrix(X), "labels": csc_matrix([[1, 1, -1]]), "bag_ids": [[1, 1, 2]]},
    )
    assert_two_bags(*read_bags(tmp_path / "a.mat"))
    cells = np.empty((1, 3), dtype=object)
    cells[0] = X[:2].T, X[2:].T, X.T
    savemat(tmp_path / "b.mat", {"D": cells, "L": [[10], [2], [1]]})
    bags, targets, terms = read_bags(tmp_path / "b.mat")
    assert (bags.sizes.tolist(), terms, targets.argmax(1).tolist()) == (
        [2, 1, 3],
        ["1", "2", "10"],
        [2, 1, 0],
    )


def test_multi_label_and_unlabelled_arff(tmp_path):
    text = HEADER + "@attribute owl {0,1}\n@attribute jay {0,1}\n@data\np,'1,2',1,?\np,'3,4',0,1\n"
    _, targets, terms = read_bags(write(tmp_path, "a.arff", text))
    np.testing.assert_equal((targets, terms), ([[1, np.nan], [0, 1]], ["owl", "jay"]))
    assert read_bags(write(tmp_path, "a.arff", HEADER + "@data\np,'1,2'\n"))[1:] == (None, [])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.arff", ARFF.replace("3,4", "3,?"), "line 10, bag 'p': has a missing value"),
        ("a.arff", ARFF.replace("3,4", "3"), "line 10.*1 values"),
        ("a.arff", ARFF.replace("'5,6'", "'5,6"), "line 11: a quote"),
        ("a.csv", "1,7,1,2\n1,7,3\n", "line 2: 3 values"),
        ("a.csv", "cat,7,1\ndog,7,3\n", "both the labels"),
        ("a.mat", "junk", "not a readable MATLAB"),
        ("a.h5", "junk", "not a readable feature file"),
    ],
    ids=range(7),
)
def test_broken_files_name_the_line_and_the_cause(tmp_path, name, text, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_bags(write(tmp_path, name, text))


def test_a_folder_of_slides_keeps_coordinates_and_reads_each_slide_once(tmp_path):
    for name, rows in (("s1", X[:2]), ("s2", X[2:])):
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            file["features"], file["coords"] = rows.astype(np.float32), 256 * rows.astype(int)
        torch.save(torch.tensor(rows), tmp_path / f"{name}.pt")
    bags, targets, terms = read_bags(tmp_path)
    assert (bags.names, bags.coords.tolist(), targets, terms) == (
        ["s1.h5", "s2.h5"],
        (256 * X).tolist(),
        None,
        [],
    )
    np.save(tmp_path / "s3.npy", X)
    assert read_bags(tmp_path)[0].sizes.tolist() == [2, 1, 3] and read_bags(tmp_path / "s1.pt")[0].shape == (
        1,
    )


@pytest.mark.parametrize("shape", [(0, 4), (0,)])
def test_an_empty_slide_is_named(tmp_path, shape):
    with h5py.File(tmp_path / "blank.h5", "w") as file:
        file["features"] = np.zeros(shape)
    with pytest.raises(InputError, match=r"blank\.h5: the bag is empty"):
        read_bags(tmp_path)


def test_a_pt_file_is_never_unpickled_freely(tmp_path):
    torch.save({"features": torch.nn.Linear(1, 1)}, tmp_path / "a.pt")
    with pytest.raises(InputError, match="not safe"):
        read_bags(tmp_path / "a.pt")


def test_the_public_files(data):
    read = {path.name: read_bags(path) for path in (data / "bags").iterdir() if path.suffix != ".xml"}
    for name in ("musk1.arff", "musk1.csv", "clean1.data"):
        bags, y, _ = read[name]
        assert (len(bags), bags.instances.shape, y.shape, y.sum()) == (92, (476, 166), (92, 1), 47)
        assert torch.equal(bags.instances.sum(0), read["musk1.csv"][0].instances.sum(0))
    assert read["elephant.arff"][1].sum() == read["elephant.mat"][1].sum() == 100
    assert (read["corel2000.mat"][1].shape, len(read["birds_train.arff"][2])) == ((2000, 20), 19)
