"""Numbers, grades, follow-up and folds, as tables hold them."""

import numpy as np
import pytest

from torchmil import InputError
from torchmil.evaluation.splits import read_splits
from torchmil.io import read_labels

NAN = np.nan


@pytest.fixture
def read(tmp_path):
    def run(columns, **options):
        rows = zip(["image", "a", "b", "c"], *([header, *cells] for header, cells in columns.items()))
        (tmp_path / "t.csv").write_text("".join(";".join(row) + "\n" for row in rows))
        return read_labels(tmp_path / "t.csv", **options)

    return run


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["0,712", "1,5", "[Not Available]"], [0.712, 1.5, NAN]),
        (["1,234.5", "2,000", "'--"], [1234.5, 2000, NAN]),
        (["1.234,5", "2.000", ""], [1234.5, 2000, NAN]),
        (["1 200", "\u22123", "1e-2"], [1200, -3, 0.01]),
        (["1.234", "0", "1"], [1.234, 0, 1]),
    ],
)
def test_numbers_read_in_any_language(read, cells, values):
    assert read({"size": cells}, task="regression").matrix[:, 0] == pytest.approx(values, nan_ok=True)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1,234", "5", "7"], "decimals or thousands"),
        (["0,5", "0.5", "1"], "both"),
        ([">89", "5", "7"], "no number"),
    ],
)
def test_doubtful_numbers_are_refused(read, cells, message):
    with pytest.raises(InputError, match=f"'size' has.*{message}"):
        read({"size": cells}, task="regression")


@pytest.mark.parametrize(
    "order",
    [
        ["9", "10", "11"],
        ["G1", "g2", "G10"],
        ["Stage IIA", "Stage IIB", "Stage IV"],
        ["0", "1+", "3+"],
        ["mild", "moderate", "severe"],
    ],
)
def test_an_evident_order_is_found(read, order):
    labels = read({"grade": order[::-1]}, task="ordinal")
    assert labels.grades == order and labels.matrix[:, 0].tolist() == [2, 1, 0]


def test_any_other_order_must_be_given(read):
    cells = {"grade": ["G2", "GX", "G1"]}
    with pytest.raises(InputError, match=r"not evident.*`grades`"):
        read(cells, task="ordinal")
    with pytest.warns(UserWarning, match="'GX' in 'grade' is not among `grades`"):
        assert read(cells, grades=["g1", "g2"]).matrix[:, 0] == pytest.approx([1, NAN, 0], nan_ok=True)


@pytest.mark.parametrize(
    ("option", "header", "cells"),
    [
        ("event_column", "vital_status", ["Dead", "alive", "Not Reported"]),
        ("event_column", "OS_STATUS", ["1:DECEASED", "0:LIVING", ""]),
        ("event_column", "relapse", ["TRUE", "FALSE", "NA"]),
        ("censored_column", "censorship", ["0.0", "1.0", ""]),
    ],
)
def test_events_read_the_right_way_round(read, option, header, cells):
    labels = read({"months": ["1,5", "20", "3"], header: cells}, time_column="months", **{option: header})
    np.testing.assert_array_equal(labels.matrix, [[1.5, 1], [20, 0], [3, NAN]])


@pytest.mark.parametrize(
    ("times", "option", "header", "cells", "message"),
    [
        ("1 2 3", "event_column", "censorship", "0 1 1", "give it as `censored_column`"),
        ("1 2 3", "censored_column", "os_event", "0 1 1", "give it as `event_column`"),
        ("1 2 3", "event_column", "status", "1 2 2", "must be 0 and 1, or Alive and Dead"),
        ("1 -2 3", "event_column", "status", "1 0 1", "line 3: 'days' has the negative time -2"),
        (
            "1 NA NA",
            "event_column",
            "status",
            "Dead Alive Alive",
            "blank for 2 of the 2 rows without an event",
        ),
    ],
)
def test_follow_up_that_would_mislead_is_refused(read, times, option, header, cells, message):
    with pytest.raises(InputError, match=message):
        read({"days": times.split(), header: cells.split()}, time_column="days", **{option: header})


@pytest.mark.parametrize(
    "text",
    [
        ",train,val,test\n0,a,c,d\n1,b,,\n",
        ",train,val\n0,a,d\n1,b,\n",
        ",train,val,test\na,True,False,False\nb,True,False,False\nc,False,True,False\nd,False,False,True\n",
        "case_id,slide_id,fold_0\n1,a,train\n1,b,train\n2,c,val\n3,d,test\n",
    ],
)
def test_folds_read_as_they_are_published(tmp_path, text):
    for number in (2, 10):
        (tmp_path / f"splits_{number}.csv").write_text(text)
    (tmp_path / "splits_2_bool.csv").write_text(text)
    (tmp_path / "splits_2_descriptor.csv").write_text(",train,val,test\nLUAD,5,1,1\n")
    first, second = read_splits(tmp_path)
    assert "splits_2" in first.where and first[1:] == second[1:] == (["a", "b"], ["d"])
