import pickle

import h5py
import numpy as np
import pytest
import torch

from torchmil import InputError
from torchmil.core.layouts import SlideGeometry
from torchmil.io import read_bags
from torchmil.io.bags.feature_files import FeatureFile, TileGeometry

X = np.arange(12, dtype=np.float32).reshape(3, 4)
COORDS = np.array([[0, 0], [1024, 0], [0, 1024]])
CLAM = {"patch_size": 256, "patch_level": 1, "downsample": [4.0, 4.0], "level_dim": [500, 600]}
TRIDENT = {
    "patch_size": 256,
    "patch_size_level0": 512,
    "level0_magnification": 40,
    "target_magnification": 20,
    "overlap": 0,
    "level0_width": 2000,
    "level0_height": 2400,
}


def h5(path, attributes=None, **datasets):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, values in datasets.items():
            file.create_dataset(name, data=values, chunks=True)
        for name, values in (attributes or {}).items():
            file[name].attrs.update(values)
    return path


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("kind", ["h5", "npy", "tensor", "array"])
def test_any_rows_are_read_in_the_stored_type(tmp_path, kind, batched):
    values = np.random.default_rng(0).normal(size=(5000, 3)).astype(np.float16)
    stored, path = values[None] if batched else values, tmp_path / f"a.{kind if len(kind) < 4 else 'pt'}"
    if kind == "h5":
        h5(path, features=stored)
    elif kind == "npy":
        np.save(path, stored)
    else:
        torch.save(torch.from_numpy(stored) if kind == "tensor" else stored, path)
    file = pickle.loads(pickle.dumps(FeatureFile(path)))
    assert (file.shape, file.dtype, file.coords()) == ((5000, 3), torch.float16, None)
    for rows in ([4999, 3, 2048, 3], np.arange(4000, 10, -3), slice(7, 90), np.zeros(0, int)):
        assert torch.equal(file.read(rows), torch.from_numpy(values[rows]))
    assert np.array_equal(read_bags(path)[0].instances, values)


@pytest.mark.parametrize("values", [X, np.asfortranarray(X), X.astype(">f8"), X.astype(np.int16)])
def test_a_pt_file_may_hold_arrays(tmp_path, values):
    allowed = set(torch.serialization.get_safe_globals())
    torch.save({"feats": values, "coords": COORDS}, tmp_path / "a.pt")
    bags = read_bags(tmp_path)[0]
    assert (bags.instances.tolist(), bags.coords.tolist()) == (X.tolist(), COORDS.tolist())
    assert set(torch.serialization.get_safe_globals()) == allowed


@pytest.mark.parametrize("values", [X.astype(object), np.zeros(3, "f4,O"), np.ma.array(X), X.astype(str)])
def test_arrays_of_anything_but_numbers_are_not_unpickled(tmp_path, values):
    torch.save(values, tmp_path / "a.pt")
    with pytest.raises(InputError, match="not safe"):
        read_bags(tmp_path)


def test_an_empty_array_is_an_empty_slide(tmp_path):
    torch.save(X[:0], tmp_path / "a.pt")
    with pytest.raises(InputError, match=r"a\.pt: the bag is empty"):
        read_bags(tmp_path)


@pytest.mark.parametrize("with_h5", [False, True])
def test_clams_patches_give_the_coordinates(tmp_path, with_h5):
    h5(tmp_path / "patches/a.1.h5", {"coords": CLAM}, coords=COORDS)
    (tmp_path / "features/pt_files").mkdir(parents=True)
    torch.save(torch.from_numpy(X), tmp_path / "features/pt_files/a.1.pt")
    if with_h5:
        h5(tmp_path / "features/h5_files/a.1.h5", features=X, coords=COORDS)
    for folder in (tmp_path, tmp_path / "features/pt_files"):
        bags = read_bags(folder)[0]
        assert (bags.instances.tolist(), bags.coords.tolist()) == (X.tolist(), COORDS.tolist())
        geometry = FeatureFile(folder / bags.names[0]).geometry
        assert geometry == TileGeometry(1024, 256, slide=SlideGeometry((2000, 2400)))


def test_patches_that_do_not_fit_or_have_no_features_are_named(tmp_path):
    h5(tmp_path / "patches/a.h5", coords=COORDS[:2])
    torch.save(torch.from_numpy(X), tmp_path / "a.pt")
    with pytest.warns(UserWarning, match=r"ignoring the coordinates in .*a\.h5"):
        assert read_bags(tmp_path)[0].coords is None
    with pytest.raises(InputError, match=r"a\.h5: .*only coords"):
        read_bags(tmp_path / "patches")


@pytest.mark.parametrize("suffix", ["h5", "pt"])
def test_tridents_folder(tmp_path, suffix):
    h5(tmp_path / "patches/a_patches.h5", {"coords": TRIDENT}, coords=COORDS)
    path = tmp_path / f"features_uni_v1/a.{suffix}"
    h5(path, {"coords": TRIDENT, "features": {"encoder": "uni_v1"}}, features=X, coords=COORDS)
    if suffix == "pt":
        torch.save(X, path)
    bags = read_bags(tmp_path)[0]
    assert (bags.names, bags.coords.tolist()) == ([f"features_uni_v1/a.{suffix}"], COORDS.tolist())
    encoder = "uni_v1" if suffix == "h5" else None
    assert FeatureFile(path).geometry == TileGeometry(512, 256, 0.5, SlideGeometry((2000, 2400), 0.25, True))
    assert FeatureFile(path).origin.get("encoder") == encoder


def test_stamps_coordinates_are_microns(tmp_path):
    root = {"unit": "um", "tile_size_um": 112.0, "tile_size_px": 224, "extractor": np.bytes_("virchow2")}
    file = FeatureFile(h5(tmp_path / "a.h5", {"/": root}, feats=X.astype(np.float16), coords=COORDS / 4))
    assert file.geometry == TileGeometry(112, 224, 0.5, microns=1)
    assert file.origin == {"instances": "tiles", "encoder": "virchow2", "mpp": 0.5, "size": 224}
    assert file.read().tolist() == X.tolist()


@pytest.mark.parametrize(
    "key, stride, microns", [("feats", 224, 256 / 224), ("feats", 256, None), ("features", 224, None)]
)
def test_only_stamps_first_files_count_224_for_256_microns(tmp_path, key, stride, microns):
    file = FeatureFile(h5(tmp_path / "a.h5", **{key: X}, coords=(COORDS // 1024 + 3) * stride))
    assert file.geometry.microns == microns


@pytest.mark.parametrize("kind", ["h5", "npy", "pt"])
def test_a_slide_encoders_vector_is_a_bag_of_one(tmp_path, kind):
    path = tmp_path / f"a.{kind}"
    if kind == "h5":
        h5(path, {"coords": TRIDENT}, features=X[1], coords=COORDS)
    elif kind == "npy":
        np.save(path, X[1])
    else:
        torch.save(torch.from_numpy(X[1]), path)
    h5(tmp_path / "patches/a.h5", {"coords": TRIDENT}, coords=COORDS)
    bags = read_bags(path)[0]
    assert (bags.instances.tolist(), bags.coords) == ([X[1].tolist()], None)


@pytest.mark.parametrize(
    "row",
    [
        'a\t"1,2\\n3,4"\t1',
        'a \t\t"1\\t2\\n3\t4"\t1\t{2}\t% it\'s heavy',
        'a,\t"1,\t2\\n3 ,4"\t,1 % one, "two',
        'a,"1,2\\n3,4",1% glued',
    ],
)
def test_arff_with_tabs_and_comments(tmp_path, row):
    (tmp_path / "a.arff").write_text(
        "%it's a comment, this\n@relation r % one\n@attribute\tid\t{a,'b %',c%20d,5%} % {names}\n"
        "@attribute bag relational% two\n@attribute x numeric % x's\n@attribute y numeric\n@end bag %\n"
        f"@attribute class {{0,\t1}}\t% {{2}}\n@data% rows\n{row}\n'b %','5,6',0\nc%20d,'7,8',0\n5%,'9,9',0\n"
    )
    bags, targets, _ = read_bags(tmp_path / "a.arff")
    assert bags.names == ["a", "b %", "c%20d", "5%"] and targets[:, 0].tolist() == [1, 0, 0, 0]
    assert bags.instances.tolist() == [[1, 2], [3, 4], [5, 6], [7, 8], [9, 9]]
