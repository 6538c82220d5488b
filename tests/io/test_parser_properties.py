import csv

import numpy as np
from bench.mutation import parse_damaged
from hypothesis import given
from hypothesis import strategies as st

from torchmil.io import read_bags, read_labels

TERM = st.text("abcé=<>'\"$-0 ", min_size=1, max_size=6).map(lambda text: f"t{' '.join(text.split())}t")


def test_damaged_files_give_a_result_or_our_own_error(tmp_path):
    assert {parse_damaged(seed, tmp_path) for seed in range(1500)} == {True, False}


@given(
    rows=st.lists(st.sets(TERM, max_size=3), min_size=1, max_size=6),
    delimiter=st.sampled_from(",;\t"),
    between=st.sampled_from(";|,"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_any_table_that_csv_writes_reads_back(tmp_path, rows, delimiter, between, encoding):
    with (tmp_path / "t.csv").open("w", newline="", encoding=encoding) as file:
        lines = [(f"{i:03}.png", between.join(sorted(terms))) for i, terms in enumerate(rows)]
        csv.writer(file, delimiter=delimiter).writerows([("image", "terms"), *lines])
    labels = read_labels(tmp_path / "t.csv")
    assert [{labels.terms[t] for t in np.flatnonzero(row)} for row in labels.matrix] == rows


@given(
    bags=st.lists(
        st.lists(st.tuples(*[st.floats(-1e6, 1e6, width=32)] * 2), min_size=1, max_size=3),
        min_size=1,
        max_size=4,
    )
)
def test_any_bags_written_as_arff_read_back(tmp_path, bags):
    header = (
        "@attribute id string\n@attribute b relational\n@attribute x real\n@attribute y real\n@end b\n@data\n"
    )
    rows = ["n,'" + "\\n".join(f"{x!r},{y!r}" for x, y in bag) + "'" for bag in bags]
    (tmp_path / "t.arff").write_text(header + "\n".join(rows))
    assert [list(map(tuple, bag.tolist())) for bag in read_bags(tmp_path / "t.arff")[0]] == bags
