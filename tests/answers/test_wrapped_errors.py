"""Running out of memory is recognised behind the errors that libraries wrap it in."""

import sys
import weakref

import numpy as np
import pytest
import torch
from cards import cards
from support import MiB, eventually, scratch

import trimtab as tt
from trimtab.devices import errors

pytestmark = pytest.mark.gpu


class Failure(Exception):
    def __eq__(self, other):
        return isinstance(other, Failure)

    __hash__ = None


def explicit(work):
    try:
        return work()
    except Exception as error:
        raise Failure("the model failed") from error


def implicit(work):
    try:
        return work()
    except Exception:
        raise Failure("the model failed")  # noqa: B904


def hidden(work):
    try:
        return work()
    except Exception:
        raise Failure("the model failed") from None


def grouped(work):
    try:
        return work()
    except Exception as error:
        found = [KeyError("cancelled"), error]
    raise ExceptionGroup("workers failed", found)


def circular(work):
    try:
        return explicit(work)
    except Failure as error:
        error.__cause__.__cause__ = error
        raise


def deep(work):
    return hidden(lambda: grouped(lambda: explicit(lambda: implicit(work))))


wrappers = pytest.mark.parametrize("wrap", [explicit, implicit, hidden, grouped, circular, deep])


@pytest.fixture(autouse=True)
def one_gpu(clean_cards):
    with tt.Runtime(gpus=1):
        yield


def hungry(x):
    kept = x * 2
    scratch(len(x), tt.device())
    return kept


@wrappers
def test_the_call_is_cut(wrap):
    x = torch.arange(200.0)
    task = tt.task(lambda x: wrap(lambda: hungry(x)), split="x", on="gpu", page=False)
    assert torch.equal(task(x), x * 2)


@wrappers
def test_the_host_too(wrap):
    def work(x):
        return x + len(np.empty(1 << 60 if len(x) > 10 else 1, "u1"))

    task = tt.task(lambda x: wrap(lambda: work(x)), split="x", on="cpu")
    assert task(np.arange(50)).tolist() == list(range(1, 51))


@wrappers
def test_the_size_is_read_and_every_frame_is_freed(wrap):
    def work():
        tensor = torch.ones(1)
        held.append(weakref.ref(tensor))
        torch.empty(1 << 40, dtype=torch.uint8, device="cuda")

    held = []
    with pytest.raises(Exception, match="failed") as caught:
        wrap(work)
    errors.drop_frames(error := caught.value)
    del caught
    assert errors.requested_bytes(error) == pytest.approx(MiB * MiB, rel=0.01)
    assert held[0]() is None


def test_an_error_of_the_programs_own_reaches_it():
    def body(x):
        try:
            hungry(x)
        finally:
            raise KeyError("no such label")

    with pytest.raises(KeyError, match="no such label"):
        tt.task(body, split="x")(torch.ones(200))


def test_a_refusal_has_the_wrapper_as_its_cause():
    task = tt.task(lambda x: explicit(lambda: hungry(x)), on="gpu", page=False)
    with pytest.raises(tt.DoesNotFit, match="the model failed") as caught:
        task(torch.ones(200))
    assert isinstance(caught.value.__cause__, Failure)
    eventually(lambda: cards.allocated(0) == 0)


@pytest.mark.parametrize("stop", [SystemExit, KeyboardInterrupt, tt.DoesNotFit])
def test_what_ends_a_program_is_obeyed(stop):
    def body(x):
        runs.append(len(x))
        try:
            return hungry(x)
        except torch.OutOfMemoryError:
            raise stop("enough") from None

    runs = []
    assert isinstance(tt.task(body, split="x").submit(torch.ones(200)).exception(), stop)
    assert runs == [200]


def test_what_the_caller_is_handling_is_not_the_tasks():
    @tt.task(on="gpu")
    def work(weights, fails):
        contexts.append(sys.exception())
        if fails:
            raise KeyError("its own")

    contexts, weights = [], tt.data(torch.ones(4))
    try:
        scratch(1000, "cuda")
    except torch.OutOfMemoryError as handled:
        eventually(lambda: work(weights, False) or contexts[-1] is not None)  # It runs inline.
        contexts.clear()
        with pytest.raises(KeyError) as caught:
            work(weights, True)
        assert len(contexts) == 1 and handled.__traceback__ is not None
        assert not getattr(caught.value, "__notes__", None)
