"""`halo=`, `periodic=` and `iterate` give the plain program's answer."""

import logging
import os
import pickle
import signal
import subprocess

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
import trimtab_emulator as emulator
import xarray as xr
import zarr
from answers import stencils
from cards import UNIT, cards
from support import Counters, MiB, run, scratch, script

import trimtab as tt
from trimtab import reporting
from trimtab.api import current
from trimtab.api.iteration import costs
from trimtab.jobs import progress
from trimtab.values.halos import Halo
from trimtab.values.ranges import Ranges

gpu = pytest.mark.gpu


def heat(u, rate=0.25):
    u[1:-1] += rate * (u[:-2] - 2 * u[1:-1] + u[2:])


def on_cards(body=heat, **options):
    task = tt.task(body, **{"split": "u", "updates": "u", "halo": 1, "on": "gpu"} | options)
    task.variant("cuda")(body)
    return task


def field(mebibytes, width=1024):
    return np.random.default_rng(0).random((int(mebibytes * MiB) // 4 // width, width), "f4")


def after(steps, start, body=heat):
    u = start.copy()
    for _ in range(steps):
        body(u)
    return u


def bus(counters):
    return sum(each.h2d_bytes + each.d2h_bytes for each in counters)


@gpu
@pytest.mark.emulator
@pytest.mark.parametrize("first", range(0, 200, 25))
def test_seeded_programs(first, tmp_path):
    for seed in range(first, first + 25):
        (folder := tmp_path / str(seed)).mkdir()
        stencils.check(seed, folder)


@pytest.mark.parametrize("periodic", [False, True])
def test_rows_are_unneeded_only_outside_every_unfinished_window(periodic):
    draw = np.random.default_rng(0)
    for _ in range(500):
        halo = Halo(int(draw.integers(6)), int(draw.integers(1, 14)), periodic)
        is_done, finished, needed = draw.random(halo.rows) < 0.8, Ranges(), set()
        for row in draw.permutation(halo.rows).tolist():
            if is_done[row]:
                finished.add(row, row + 1)
            else:
                needed.update(np.arange(halo.rows)[halo.positions(slice(row, row + 1))])
        unneeded = {row for pair in halo.unneeded(finished) for row in range(*pair)}
        assert unneeded == set(range(halo.rows)) - needed


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"halo": -1}, "at least 0"),
        ({"halo": 1.5}, "whole number"),
        ({"halo": 1, "split": None}, "needs split="),
        ({"periodic": True}, "needs halo="),
        ({"halo": 1, "periodic": "yes"}, "True or False"),
        ({"halo": 1, "combine": "sum"}, "twice"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(tt.TrimtabError, match=words):
        tt.task(heat, **{"split": "u"} | options)


def test_the_options_are_pickled_and_changed():
    task = pickle.loads(pickle.dumps(tt.task(np.copy, split="a", halo=2, periodic=True)))
    assert task(np.arange(3)).tolist() == [0, 1, 2]
    assert task.options(halo=3)._definition.options.periodic


@pytest.mark.parametrize("combine", ["concat", list])
def test_a_result_without_rows_would_count_the_halo(combine):
    task = tt.task(lambda u: np.diff(u).max(), split="u", halo=1, combine=combine)
    with pytest.raises(tt.TrimtabError, match="a row for each row"):
        task(np.ones(5))


def test_a_periodic_call_that_cannot_be_cut_is_refused():
    u = np.arange(6.0)
    task = tt.task(lambda u, v: None, split=("u", "v"), updates="u", halo=1, periodic=True)
    with pytest.raises(tt.TrimtabError, match=r"periodic=True.*shares memory"):
        task(u[1:], u[:-1])


@gpu
@pytest.mark.parametrize("periodic", [False, True])
def test_columns_and_their_results_get_halos(periodic):
    def body(x, rest):
        scratch(100 * (len(x) > 7), tt.device())
        names, series = rest["names"], rest["series"]
        pairs = [a + b for a, b in zip(names, [*names[1:], "."], strict=True)]
        return pairs, series.shift(1), pd.Series(np.convolve(x.tolist(), [1, 1, 1])[1:-1])

    names = list("abcdefghijkl")
    series = pd.Series(np.arange(12.0), names)
    task = tt.task(body, split=("x", "rest"), halo=1, periodic=periodic, on="gpu", page=False)
    pairs, shifted, sums = task(torch.ones(12), {"names": names, "series": series, "rate": 2})
    assert pairs[-2:] == ["kl", "la" if periodic else "l."] and len(pairs) == 12
    expected = series.shift(1, fill_value=11.0) if periodic else series.shift(1)
    pd.testing.assert_series_equal(shifted, expected)
    end = 3.0 if periodic else 2.0
    pd.testing.assert_series_equal(sums, pd.Series([end, *[3.0] * 10, end]))


@gpu
def test_a_periodic_call_on_handles_wraps_each_time():
    task = tt.task(lambda u: heat(u), split="u", updates="u", halo=1, periodic=True, on="gpu")
    handle = tt.data(torch.eye(40)[0].double())
    for _ in range(12):  # Enough for like calls to run inline.
        task(handle)
    assert torch.equal(handle.get()[1:], handle.get()[1:].flip(0))
    assert handle.get().sum() == 1


def test_a_mask_comes_back_with_its_rows():
    def hide_large(u):
        u[u > 2] = np.ma.masked

    tt.task(hide_large, split="u", updates="u", halo=1, periodic=True)(u := np.ma.array([0.0, 3]))
    assert u.mask.tolist() == [False, True]


class TestCheck:
    U = np.random.default_rng(0).random((40, 3))

    @staticmethod
    def wide(u, rate=0.1):
        u[2:-2] += rate * (u[:-4] + u[4:])

    @pytest.mark.parametrize("periodic", [False, True])
    @pytest.mark.parametrize("rate", [0.1, 1e-4])
    def test_a_halo_that_is_too_small(self, periodic, rate):
        task = tt.task(self.wide, split="u", updates="u", halo=1, periodic=periodic)
        u = self.U.astype("f4")
        with pytest.raises(tt.TrimtabError, match=r"`u`\[.*They agree with halo=2\."):
            task.check(u, rate)
        task.options(halo=2).check(u, rate)
        assert np.array_equal(u, self.U.astype("f4"))

    def test_no_halo_at_all(self):
        with pytest.raises(tt.TrimtabError, match=r"They agree with halo=1\."):
            tt.task(lambda u: np.diff(u, axis=0, prepend=0), split="u").check(self.U)

    def test_a_body_that_wraps_by_itself(self):
        task = tt.task(lambda u: np.roll(u, 1, 0), split="u", halo=1)
        with pytest.raises(tt.TrimtabError, match="halo=1 and periodic=True"):
            task.check(self.U)
        task.options(periodic=True).check(self.U)

    def test_no_halo_mends_a_global_mean(self):
        with pytest.raises(tt.TrimtabError, match=r"in pieces$"):
            tt.task(lambda u: u - u.mean(), split="u", halo=1).check(self.U)

    @pytest.mark.parametrize("on", ["cpu", pytest.param("gpu", marks=gpu)])
    def test_a_file_is_left_alone(self, on, tmp_path):
        with h5py.File(tmp_path / "file", "w") as file:
            u = file.create_dataset("u", data=self.U)
            with pytest.raises(tt.TrimtabError, match="halo=2"):
                on_cards(self.wide, on=on).check(u)
            on_cards(self.wide, on=on, halo=2).check(u)
            assert np.array_equal(u, self.U)


class TestIterate:
    def test_mistakes(self):
        with pytest.raises(tt.TrimtabError, match="both split= and updates="):
            tt.task(heat, split="u").iterate(3, np.ones(5))
        for steps in (-1, 2.0, np.ones(3)):
            with pytest.raises(tt.TrimtabError, match="steps="):
                on_cards().iterate(steps, np.ones(5))

    def test_no_steps(self):
        tt.task(lambda u: 1 / 0, split="u", updates="u").iterate(0, np.ones(5))

    def test_a_call_that_cannot_be_cut_is_repeated(self):
        @tt.task(split="u", updates=("u", "clock"), halo=1)
        def forced(u, clock):
            clock["t"] += 1
            u += clock["t"]

        forced.iterate(4, u := np.zeros(9), clock={"t": 0})
        assert u.tolist() == [10] * 9

    def test_inside_a_task(self):
        outer = tt.task(lambda u: on_cards(on="any").iterate(5, u), updates="u", on="cpu")
        outer(u := field(0.1))
        assert np.allclose(u, after(5, field(0.1)))

    @gpu
    @pytest.mark.emulator
    def test_a_field_that_fits_crosses_the_bus_about_once_each_way(self):
        u, counters = field(8), [Counters(0), Counters(1)]
        on_cards().iterate(100, u)
        assert np.allclose(u, after(100, field(8)), atol=1e-5)
        assert all(each.kernels for each in counters) and bus(counters) < 4 * u.nbytes

    @gpu
    def test_a_lone_slab_sends_no_edges_home(self):
        u, counters = field(2), Counters(0)
        on_cards(on="cuda:0").iterate(100, u)
        assert np.allclose(u, after(100, field(2)), atol=1e-5)
        assert counters.d2h_bytes == u.nbytes

    @gpu
    @pytest.mark.emulator
    @pytest.mark.parametrize("rate", [2e9, 1e6], ids=["slow copies", "slow steps"])
    def test_steps_for_a_visit_follow_the_costs(self, rate, monkeypatch):
        monkeypatch.setattr(costs, "_MOVING_S", 1e-7)
        monkeypatch.setattr(costs, "_GPU_STEP_S", 1 / rate)
        monkeypatch.setattr(costs.Costs, "learn_from_pass", lambda *_: None)
        u, counters = field(8), [Counters(0), Counters(1)]
        with tt.Runtime(gpu_memory="3MiB"):
            on_cards().iterate(8, u)
        assert np.allclose(u, after(8, field(8)), atol=1e-5)
        trips = sum(each.d2h_bytes for each in counters) / u.nbytes
        assert trips == 1 if rate > 1e9 else trips >= 4

    @gpu
    @pytest.mark.emulator
    def test_costs_are_measured_and_kept(self):
        def known():
            submitter = current.get()
            return costs.Costs(submitter, submitter.examine(task._definition, (u,), ()))

        task, u = on_cards(), field(8)
        with tt.Runtime(gpu_memory="3MiB"):
            guessed = known()
            task.iterate(4, u)
        with tt.Runtime(gpu_memory="3MiB"):
            measured = known()
        assert measured._step != guessed._step and measured._moving != guessed._moving
        assert 1.5 < measured.working < 4 and measured.working != guessed.working

    @gpu
    def test_it_follows_the_tasks_on_its_handle(self, tmp_path):
        with h5py.File(tmp_path / "file", "w") as file:
            handle = tt.data(file.create_dataset("u", data=field(2)))
            task = on_cards(periodic=True)
            task.submit(handle)
            task.iterate(3, handle)
            expected = after(4, np.pad(field(2), [(4, 4), (0, 0)], "wrap"))[4:-4]
            assert np.allclose(handle.get(), expected, atol=1e-5)

    @gpu
    def test_a_handle_stays_on_its_card(self):
        handle, counters = tt.data(field(2)), Counters(0)
        for _ in range(3):
            on_cards(on="cuda:0").iterate(4, handle)
        assert counters.h2d_bytes == 2 * MiB
        assert np.allclose(handle.get(), after(12, field(2)), atol=1e-5)

    @gpu
    def test_slabs_that_do_not_fit_start_again_in_pieces(self, caplog):
        def hungry(u):
            heat(u)
            scratch(100 * (len(u) > 200), tt.device())

        on_cards(hungry).iterate(6, u := field(4))
        assert np.allclose(u, after(6, field(4)), atol=1e-5)
        assert "starts again in pieces" in caplog.text

    @gpu
    @pytest.mark.emulator
    def test_a_neighbour_takes_a_card_midway(self):
        def crowded(u, calls=[]):  # noqa: B006
            calls.append(None)
            if len(calls) == 50:
                emulator.occupy(0, 64 * MiB)
            heat(u)

        on_cards(crowded).iterate(90, u := field(4))
        assert np.allclose(u, after(90, field(4)), atol=1e-5)

    @gpu
    def test_an_error_in_slabs_leaves_the_field_as_it_was(self, caplog):
        def failing(u, calls=[]):  # noqa: B006
            calls.append(None)
            heat(u, 1 / (150 - len(calls)) * 0 + 0.25)

        with pytest.raises(ZeroDivisionError, match="No row of `u` was written"), tt.Runtime():
            on_cards(failing).iterate(200, u := field(4))
        assert np.array_equal(u, field(4))
        assert not [record for record in caplog.records if record.levelno >= logging.ERROR]
        assert cards.allocated(0) == 0

    @gpu
    def test_neighbours_do_not_each_draw_for_a_row(self):
        def noisy(u, lengths=[]):  # noqa: B006
            lengths.append(len(u))
            u += torch.rand_like(u)

        on_cards(noisy).iterate(20, u := np.zeros((1024, 1024), "f4"))
        assert set(noisy.__defaults__[0]) <= {513, 1024}
        assert u.mean() == pytest.approx(10, rel=0.01)

    def test_the_first_step_is_timed_by_itself(self, monkeypatch):
        shown = []
        monkeypatch.setattr(reporting, "report", lambda source, done, total: shown.append(done))
        on_cards(on="cpu").iterate(50, field(0.1))
        assert shown[:2] == [0, 1] and shown[-1] == 50

    def test_progress(self, tmp_path, monkeypatch):
        monkeypatch.setenv(reporting.VARIABLE, str(tmp_path / "progress"))
        task, report = on_cards(on="cpu"), tmp_path / "progress.loop"
        task.iterate(7, field(0.1))
        assert progress.parse(report.read_text()) == (7, 7)
        for _ in tt.resumable(range(2), tmp_path / "loop"):
            report.unlink(missing_ok=True)
            task.iterate(7, field(0.1))
            assert not report.exists()  # The loop around it speaks for the job.


@pytest.mark.parametrize("storage", ["memmap", "hdf5", "zarr"])
def test_a_resumable_loop_that_is_killed_with_its_file_half_stepped(storage, tmp_path):
    start = field(0.05, 16)
    np.save(tmp_path / "u.npy", start)
    with h5py.File(tmp_path / "u.h5", "w") as file:
        file["u"] = start
    zarr.create_array(tmp_path / "u.zarr", data=start)
    opening = {
        "memmap": "np.load('u.npy', 'r+')",
        "hdf5": "__import__('h5py').File('u.h5', 'r+')['u']",
        "zarr": "__import__('zarr').open_array('u.zarr')",
    }
    source = f"""
        import os, sys, numpy as np, trimtab as tt

        @tt.task(split="u", updates="u", halo=1)
        def heat(u):
            u[1:-1] += 0.25 * (u[:-2] - 2 * u[1:-1] + u[2:])

        u = {opening[storage]}
        for stage in tt.resumable(range(4), "loop", every=sys.argv[2], state={{"u": u}}):
            heat.iterate(3, u)
            if stage == int(sys.argv[1]):
                os.kill(os.getpid(), 9)
        np.save("final.npy", u[...])
    """
    command, environment = script(tmp_path, source), os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    for stage, every, status in [
        (0, "1h", -signal.SIGKILL),
        (2, "0", -signal.SIGKILL),
        (9, "0", 0),
    ]:
        done = subprocess.run([*command, str(stage), every], cwd=tmp_path, env=environment)
        assert done.returncode == status
    assert np.allclose(np.load(tmp_path / "final.npy"), after(12, start), atol=1e-6)


@pytest.mark.parametrize("memory", [None, "2MiB"], ids=["slabs", "passes"])
def test_a_card_breaks_midway(memory, tmp_path):
    source = f"""
        import numpy as np, trimtab as tt, trimtab_emulator as emulator

        def shift(u):
            u[1:] = u[:-1] + 1

        task = tt.task(shift, split="u", updates="u", halo=1, periodic=True, on="gpu")
        task.variant("cuda")(shift)
        start = np.arange(1 << 20, dtype="f4").reshape(1024, -1)
        emulator.fail_kernels(1, "illegal_address", after=70)
        with tt.Runtime(gpu_memory={memory!r}):
            task.iterate(60, u := start.copy())
        assert np.array_equal(u, np.roll(start, 60, 0) + 60)
    """
    assert "cuda:1 is no longer used" in run(script(tmp_path, source, card="64MiB", gpus=2)).stderr


def test_a_labelled_field_is_restored(tmp_path):
    def loop(u):
        for _ in tt.resumable(range(2), tmp_path, state={"u": u}):
            u += 1
        return u.values.tolist()

    assert loop(xr.DataArray(np.zeros(3))) == loop(xr.DataArray(np.zeros(3))) == [2, 2, 2]


def test_so_are_its_coordinates(tmp_path):
    def loop(stop):
        coords = {"time": np.datetime64("2000-01-01", "ns"), "x": ("x", [0.0, 1], {"unit": "m"})}
        state = {"u": xr.DataArray(np.zeros(2), coords, "x")}
        for step in tt.resumable(range(4), tmp_path / str(stop is False), "0", state=state):
            if step == 2 and stop:
                raise KeyError(step)
            u = state["u"] + 1
            u["time"], u["x"] = u.time + np.timedelta64(1, "D"), u.x.copy(data=u.x.values * 2)
            state["u"] = u
        return state["u"]

    with pytest.raises(KeyError):
        loop(stop=True)
    xr.testing.assert_identical(loop(stop=None), loop(stop=False))


@pytest.mark.parametrize("storage", ["hdf5", "zarr"])
def test_a_files_attributes_are_restored_and_its_shape_must_stay(storage, tmp_path):
    def loop(stop):
        for step in tt.resumable(range(4), tmp_path / "loop", "0", state={"u": u}):
            u.attrs["time"] = u.attrs.get("time", 0) + 0.5
            if step == stop:
                u.attrs["failed"] = True
                raise KeyError(step)

    with h5py.File(tmp_path / "u.h5", "w") as file:
        u = file.create_dataset("u", data=np.ones(1), maxshape=(None,))
        u = u if storage == "hdf5" else zarr.create_array(tmp_path / "u.zarr", data=np.ones(1))
        with pytest.raises(KeyError):
            loop(stop=2)
        u.resize((2,))
        with pytest.raises(tt.TrimtabError, match=r"shape \(1,\), for a .* shape \(2,\)"):
            loop(stop=None)
        u.resize((1,))
        loop(stop=None)
        assert dict(u.attrs) == {"time": 2}


@gpu
@pytest.mark.parametrize("halo", [0, 1])
def test_a_body_that_seeds_draws_what_whole_calls_do(halo):
    def kick(u):
        torch.manual_seed(1)
        u += torch.rand(u.shape).to(u.device)

    u, expected = torch.zeros(2048, 1024), torch.zeros(2048, 1024)
    tt.task(kick, split="u", updates="u", halo=halo, on="gpu").iterate(2, u)
    kick(expected), kick(expected)
    assert torch.equal(u, expected)


@gpu
def test_the_game_of_life_on_a_torus():
    def life(board):
        rows = board + board.roll(1, 0) + board.roll(-1, 0)
        near = rows + rows.roll(1, 1) + rows.roll(-1, 1) - board
        board[...] = (near == 3) | (board.bool() & (near == 2))

    board = (torch.rand(2 * UNIT // 1024, 1024) < 0.3).to(torch.uint8)
    expected, task = board.clone(), tt.task(life, split="board", updates="board", on="gpu")
    task = task.options(halo=1, periodic=True)
    for memory in (None, UNIT):
        with tt.Runtime(gpu_memory=memory):
            task.iterate(10, board)
        for _ in range(10):
            life(expected)
        assert torch.equal(board, expected)


@gpu
def test_a_convolution_by_a_model():
    model = torch.nn.Sequential(*(torch.nn.Conv1d(2, 2, 5, padding=2) for _ in range(2)))
    signal = torch.randn(1, 2, 400_000 * UNIT // MiB)
    task = tt.task(torch.no_grad()(lambda model, x: model(x)), split={"x": -1}, halo=4, on="gpu")
    with tt.Runtime(gpu_memory=2 * UNIT), torch.no_grad():
        assert torch.allclose(task(model, signal), model(signal), atol=1e-5)
        with pytest.raises(tt.TrimtabError, match="halo=4"):
            task.options(halo=2).check(model, signal[..., :64])
