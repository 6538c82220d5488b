import csv

import pytest

from torchmil.io import read_labels
from torchmil.report.outputs import as_list


@pytest.mark.parametrize("write", [as_list, repr])
@pytest.mark.parametrize("terms", [["5' 3\", tall", "it's"], ['"', "a;b"], ["a\\b", "c,\\"]])
def test_listed_terms_keep_their_quotes_and_backslashes(tmp_path, terms, write):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["image", "terms"], ["a.jpg", write(terms)]])
    assert read_labels(tmp_path / "a.csv").terms == terms
