import csv
import io
from dataclasses import replace

import numpy as np
import pytest
import torch

from torchmil import Annotation
from torchmil.core.layouts import RegionMap
from torchmil.io import read_labels
from torchmil.io.files import write_bytes
from torchmil.io.images.reading import Picture
from torchmil.report import heat_map, overlay
from torchmil.report.outputs import csv_writer, overlay_names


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
