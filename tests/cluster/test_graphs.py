"""Tiles, accumulations and copies to read, on a cluster."""

import h5py
import numpy as np
import pytest

import trimtab as tt


@tt.task(accumulates="c")
def gemm(a, b, c):
    c += a @ b


def test_a_tiled_product_is_accumulated_and_can_be_read_on_the_way(cluster):
    values, out = np.arange(16.0).reshape(4, 4), np.zeros((4, 4))
    whole = tt.data(out)
    a, c = tt.data(values).tiles(2), whole.tiles(2)
    for rounds in (1, 2):
        for i, j, k in np.ndindex(2, 2, 2):
            gemm.submit(a[i, k], a[k, j], c[i, j])
        np.testing.assert_array_equal(whole.get(keep=True), rounds * values @ values)
    assert not out.any()
    np.testing.assert_array_equal(a[1, 1].get(keep=True), values[2:, 2:])
    assert tt.task(lambda row: row[1].sum())(c[0]) == (2 * values @ values)[:2, 2:].sum()
    np.testing.assert_array_equal(whole.get(), 2 * values @ values)


@pytest.mark.parametrize("keep", [False, True])
def test_the_whole_raises_a_tiles_failure(cluster, keep):
    whole = tt.data(np.zeros((4, 4)))
    grid = whole.tiles(2)
    gemm.submit(np.ones((2, 3)), np.ones((2, 2)), grid[0, 0])
    with pytest.raises(ValueError, match="matmul"):
        whole.get(keep=keep)


def test_a_tile_of_a_file_is_refused(cluster, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        tile = tt.data(file.create_dataset("a", (4, 4), float)).tiles(2)[0, 0]
        with pytest.raises(tt.TrimtabError, match="cannot leave this process"):
            gemm.submit(np.eye(2), np.eye(2), tile)
