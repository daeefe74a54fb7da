import io
import tracemalloc

import numpy as np
import pytest

from tpukit.data.chunk import Columns
from tpukit.data.readers import open_source
from tpukit.errors import UsageError

IDS = np.arange(1500 * 100).reshape(1500, 100)  # More than one read's worth.
MASK = IDS % 3 > 0
LABELS = np.arange(1500) % 3
EXAMPLES = list(zip(IDS.tolist(), MASK.tolist(), LABELS.tolist(), strict=True))


def npy(array):
    content = io.BytesIO()
    np.save(content, array)
    return content.getvalue()


@pytest.fixture
def spec(write):
    def spec(suffix=".npy", **arrays):
        paths = {name: write(name + suffix, npy(array)) for name, array in arrays.items()}
        return ",".join(f"{name}={path}" for name, path in paths.items())

    return spec


@pytest.mark.parametrize(
    ("ids", "labels"),
    [
        (IDS, LABELS),
        (IDS.astype(">u4"), LABELS[:, None]),
        (IDS.astype(np.float32), np.eye(3, dtype=np.float32)[LABELS]),
        (np.asfortranarray(IDS), np.asfortranarray(np.eye(3, dtype=bool)[LABELS])),
        (IDS[:, None, :], LABELS),
    ],
)
def test_arrays_of_any_type_and_layout(read, spec, ids, labels):
    assert read(spec(labels=labels, input_ids=ids, attention_mask=MASK)) == EXAMPLES


@pytest.mark.parametrize("dtype", ["U", "S"])
def test_gzipped_arrays_and_labels_by_name(read, spec, dtype):
    arrays = spec(".npy.gz", input_ids=[[1], [2]], labels=np.array(["no", "yes"], dtype))
    assert read(arrays) == [([1], "no"), ([2], "yes")]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(read, tmp_path, save):
    save(tmp_path / "a.npz", ids=np.asfortranarray(IDS), mask=MASK, labels=LABELS, more=[1])
    assert read(tmp_path / "a.npz") == EXAMPLES


def test_globs_pair_up_in_order(read, write, tmp_path):
    for part in (0, 1):
        write(f"x{part}.npy", npy([[part]]))
        write(f"y{part}.npy", npy([part + 5]))
    assert read(f"input_ids={tmp_path}/x*.npy,labels={tmp_path}/y*.npy") == [([0], 5), ([1], 6)]
    with pytest.raises(UsageError, match="same number of files"):
        read(f"input_ids={tmp_path}/x*.npy,labels={tmp_path}/y0.npy")


def test_an_array_is_never_held_whole(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", input_ids=np.ones((10_000, 512), np.int64))  # 41 MB
    tracemalloc.start()
    count = sum(map(len, open_source(tmp_path / "a.npz", Columns()).chunks()))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 10_000
    assert peak < 25e6


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"labels": [0]}, r"input_ids\.npy has 2, .*labels\.npy has 1"),
        ({"labels": [[0, 1], [1, 1]]}, r"row 2: 'labels' is \[1, 1\]"),
        ({"labels": np.array([0, None])}, r"labels\.npy holds pickled Python objects"),
        ({"labels": 3}, r"labels\.npy has shape \(\)"),
        ({"atention": [[1], [1]]}, "no array is called 'atention'"),
    ],
)
def test_arrays_that_do_not_fit_are_named(read, spec, arrays, message):
    with pytest.raises(UsageError, match=message):
        read(spec(input_ids=[[1], [2]], **arrays))


def test_a_damaged_file_is_named(read, write, tmp_path):
    for content in (npy(IDS)[:-1], b"not an array"):
        with pytest.raises(UsageError, match=r"a\.npy is corrupt or cut off"):
            read("input_ids=" + write("a.npy", content))
    np.savez(tmp_path / "a.npz", input_ids=IDS)
    whole = (tmp_path / "a.npz").read_bytes()
    for content in (whole[:-100], whole[:5000] + b"\xff" + whole[5001:]):
        with pytest.raises(UsageError, match=r"a\.npz is corrupt or cut off"):
            read(write("a.npz", content))
