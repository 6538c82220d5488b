"""Folds keep groups whole, and share out every term."""

import numpy as np
import pytest

from torchmil import InputError
from torchmil.core.folds import (
    assign_folds,
    calibration_folds,
    encode_groups,
    held_out_share,
    hidden,
    split_rows,
)

ROWS = np.arange(60)
Y = np.stack([ROWS % 2, ROWS < 3, ROWS < 54], 1).astype(float)  # one term is rare, and one is rarely absent


@pytest.mark.parametrize("seed", range(5))
def test_each_fold_gets_its_share_of_what_is_rare(seed):
    folds = calibration_folds(Y, None, seed)
    assert np.bincount(folds[:3]).tolist() == [1, 1, 1] and np.bincount(folds[54:]).tolist() == [2, 2, 2]
    assert np.ptp(np.bincount(folds)) <= 2 and np.ptp(np.bincount(folds, Y[:, 0])) <= 1


def test_the_seed_alone_chooses_the_folds():
    for deal in (
        lambda seed: calibration_folds(Y, None, seed),
        lambda seed: held_out_share(Y, None, 0.3, seed),
    ):
        assert np.array_equal(deal(1), deal(1)) and not np.array_equal(deal(1), deal(2))


def test_groups_stay_whole_and_each_of_a_few_is_a_fold():
    groups = ROWS // 5
    for parts in (calibration_folds(Y, groups, 0, 4), held_out_share(Y, groups, 0.3, 0)):
        assert (parts.reshape(12, 5) == parts[::5, None]).all()
    assert np.bincount(calibration_folds(Y, groups, 0, 4)).min() >= 10
    assert sorted(assign_folds(Y, ROWS // 30, 5, 0)[::30]) == [0, 1]
    assert sorted(calibration_folds(Y, ROWS // 30, 0)[::30]) == [0, 1]


def test_bags_without_labels_are_spread_evenly_too():
    assert np.bincount(assign_folds(np.full((12, 1), np.nan), None, 3, 0)).tolist() == [4, 4, 4]
    assert held_out_share(np.full((12, 1), np.nan), None, 0.25, 0).sum() == 3


@pytest.mark.parametrize("share", [0.1, 0.4])
def test_the_share_that_is_held_out_is_the_one_asked_for(share):
    held = held_out_share(Y[:, :1], None, share, 0)
    assert np.bincount(ROWS[held] % 2).tolist() == [30 * share] * 2


def test_a_fold_trains_on_all_the_other_rows_and_hides_its_own():
    (train, held), _ = split_rows(np.array([1, 0, 1, 0]))
    assert (train.tolist(), held.tolist()) == ([0, 2], [1, 3])
    assert np.isnan(hidden(Y, held)).all(1).nonzero()[0].tolist() == [1, 3] and not np.isnan(Y).any()


def test_groups_are_numbered_by_name_and_one_alone_is_refused():
    assert encode_groups(np.array(["b", 7, "b", None], object), 4).tolist() == [2, 0, 2, 1]
    with pytest.raises(InputError, match="each of the 3 bags"):
        encode_groups(["a", "b"], 3)
    with pytest.raises(InputError, match="one group"):
        calibration_folds(Y, np.zeros(60, int), 0)


def test_the_rarest_term_is_dealt_first_so_that_large_groups_do_not_crowd_it():
    groups = np.repeat(np.arange(9), [1, 1, 1, 9, 9, 9, 2, 3, 4])
    lacking = (groups < 3)[:, None]
    for y in (lacking, ~lacking):
        for seed in range(5):
            assert sorted(assign_folds(y.astype(float), groups, 3, seed)[:3]) == [0, 1, 2]
