"""Unusual containers and arguments: which go to a card, and which pass as they are."""

import collections

import numpy as np
import pytest
import scipy.sparse
import torch
from support import home, plain_or_handle

import trimtab as tt

pytestmark = pytest.mark.gpu


class Frozen(dict):
    def __setitem__(self, *_):
        raise TypeError("it is frozen")


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class Record(collections.abc.Mapping):
    def __init__(self, unit, x):
        self.unit, self._items = unit, {"x": x}

    __getitem__ = lambda self, key: self._items[key]  # noqa: E731
    __iter__ = lambda self: iter(self._items)  # noqa: E731
    __len__ = lambda self: 1  # noqa: E731


class Point(tuple):
    def __new__(cls, x, y):
        return super().__new__(cls, (x, y))


class TestWhatMoves:
    @pytest.mark.parametrize(
        ("make", "find"),
        [
            (lambda x: Frozen(x=x), lambda c: c["x"]),
            (lambda x: Attributes(x=x), lambda c: c.x),
            (lambda x: Record("m", x), lambda c: c.unit and c["x"]),
            (lambda x: Point(x, 1), lambda c: c[0]),
        ],
    )
    def test_containers_of_unusual_classes(self, make, find):
        given = make(torch.ones(2))
        result = tt.task(lambda c: make(find(c) + find(c).is_cuda), on="gpu")(given)
        assert type(result) is type(given) and torch.equal(find(result), torch.full((2,), 2.0))
        tt.task(lambda c: find(c).add_(1).dim(), updates="c", on="gpu")(given)
        assert find(given).tolist() == [2, 2]
        assert tt.task(lambda c: find(c).sum().item())(make(np.ones(2))) == 2

    def test_an_open_archive_is_passed_as_it_is(self, tmp_path):
        np.savez(tmp_path / "arrays.npz", a=np.ones(2))
        with np.load(tmp_path / "arrays.npz") as archive:
            read = tt.task(
                lambda given, x: (given is archive, x.sum() + given["a"].sum()), on="gpu"
            )
            assert read(archive, torch.ones(1)) == (True, 3)

    @pytest.mark.parametrize(
        "matrix",
        [
            scipy.sparse.eye(2, format="csr"),
            scipy.sparse.dok_array(np.eye(2)),
            np.eye(2, dtype=object),
            np.ma.masked_array(np.eye(2)),
        ],
        ids=lambda matrix: type(matrix).__name__,
    )
    def test_a_variant_is_chosen_only_if_all_arrays_move(self, matrix):
        product = tt.task(lambda a, x: (list(a @ x), tt.device()))
        product.variant("cuda")(lambda a, x: a @ x)
        assert product(matrix, np.ones(2)) == ([1, 1], "cpu")
        with pytest.raises(tt.TrimtabError, match=r"`a` holds .* its variant cannot be given"):
            product.options(on="gpu")(matrix, np.ones(2))

    @plain_or_handle
    def test_a_variant_may_change_a_container_of_arrays(self, wrap):
        step = tt.task(lambda state: None, updates="state", on="gpu")

        @step.variant("cuda")
        def _(state):
            state["u"] += 1
            state["log"].append(state["u"] * 2)
            state["log"][0] += 1

        u = np.zeros(2)
        given = wrap(state := {"u": u, "log": []})
        step(given), tt.task(len, on="cpu")(given), step(given)
        assert home(given)["u"] is u and u.tolist() == [2, 2]
        assert [(type(a), a[0]) for a in state["log"]] == [(np.ndarray, 4), (np.ndarray, 4)]
