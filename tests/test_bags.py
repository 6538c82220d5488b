import numpy as np
import pytest
import torch
from samples import numpy, ragged
from sklearn.model_selection import train_test_split
from torch.utils.data import DataLoader

from torchmil import Bags, InputError, collate

PARTS = ragged([2, 5, 1, 3], 4)


@pytest.fixture
def bags(device):
    coords = [np.full((len(part), 2), i) for i, part in enumerate(PARTS)]
    return Bags(PARTS, sources={"a": slice(0, 1), "b": [1, 2, 3]}, names=list("wxyz"), coords=coords).to(
        device
    )


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        (slice(1, 3), [1, 2]),
        (slice(None, None, -2), [3, 1]),
        ([3, 0, 0], [3, 0, 0]),
        (np.array([True, False, False, True]), [0, 3]),
        (torch.tensor([-1]), [3]),
        ((np.array([2, 1]), Ellipsis), [2, 1]),
    ],
)
def test_indexing_keeps_instances_names_coords_and_sources_together(bags, key, expected):
    chosen = bags[key]
    assert np.array_equal(numpy(chosen.instances), np.concatenate([PARTS[i] for i in expected]))
    assert chosen.names == ["wxyz"[i] for i in expected]
    assert chosen.coords[:, 0].tolist() == [i for i in expected for _ in PARTS[i]]
    assert chosen.sources == {"a": range(1), "b": range(1, 4)}


def test_an_integer_gives_the_matrix_and_no_index_gives_no_bags(bags):
    assert np.array_equal(numpy(bags[-3]), PARTS[1])
    assert bags[[]].shape == bags[2:2].shape == (0,)


def test_scikit_learn_splits_keep_the_sources(bags):
    train, test = train_test_split(bags, test_size=1, random_state=0)
    assert (len(train), len(test), train.sources) == (3, 1, bags.sources)


def test_padding_round_trips(bags):
    x, mask = bags.padded()
    assert x.shape == (4, 5, 4) and mask.sum(1).tolist() == [2, 5, 1, 3] and not x[~mask].any()
    assert torch.equal(Bags.from_padded(x, mask).instances, bags.instances)


def test_collate_packs_bags_and_stacks_labels():
    ((bags, y),) = DataLoader([(part, [1.0, 0.0]) for part in PARTS], batch_size=4, collate_fn=collate)
    assert bags.sizes.tolist() == [2, 5, 1, 3] and y.shape == (4, 2)
    assert collate([{"x": part, "id": "k"} for part in PARTS])["x"].shape == (4,)


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (np.zeros((0, 4)), "empty"),
        (np.zeros((2, 3)), "3 columns"),
        (np.zeros(4), "matrix"),
        ([["a"]], "numbers"),
    ],
)
def test_a_bad_bag_is_named(second, cause):
    with pytest.raises(InputError, match=f"bag 1 .'two'.*{cause}"):
        Bags([PARTS[0], second], names=["one", "two"])


def test_sources_must_cover_the_columns():
    with pytest.raises(InputError, match="cover"):
        Bags(PARTS, sources={"a": range(2)})
