"""Whose objects a body gets, and what the program may do with them between its calls."""

import contextvars
import copy
import io
import pickle
import threading
import time
import types
import weakref

import pytest
import torch
import trimtab_emulator as emulator
from cards import UNIT, cards
from support import Counters, eventually, floats, home, plain_or_handle, scratch
from torch import nn

import trimtab as tt

pytestmark = pytest.mark.gpu


@tt.task(updates="model", on="cuda:0")
def backward(model, x):
    model(x).square().sum().backward()


@tt.task(on="cuda:0")
@torch.no_grad()
def forward(model, x):
    return model(x)


class TestUpdates:
    @plain_or_handle
    def test_the_body_gets_the_objects_and_they_get_their_memory_back(self, wrap):
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        model(torch.randn(4, 2)).sum().backward()
        tensors = [*model.parameters(), *model.buffers(), model[0].weight.grad]
        addresses, view = [t.data_ptr() for t in tensors], model[1].running_mean.numpy()

        @tt.task(updates="own", on="gpu")
        def step(own, x):
            assert own is model and all(t.is_cuda for t in tensors)
            own(x).sum().backward()

        before, given = view.copy(), wrap(model)
        step(given, torch.randn(4, 2))
        home(given)
        assert [t.data_ptr() for t in tensors] == addresses
        assert model[0].weight.grad is tensors[-1] and (view != before).all()

    def test_a_run_that_raises_leaves_plain_arguments_as_they_were(self):
        model, log = nn.Linear(2, 2), [0]
        optimizer = torch.optim.Adam(model.parameters())
        expected = copy.deepcopy(model.state_dict())

        @tt.task(updates=("model", "optimizer", "log"), on="gpu")
        def step(model, optimizer, log):
            model(torch.ones(2, device=tt.device())).sum().backward()
            optimizer.step()
            nn.utils.parametrizations.weight_norm(model.eval())
            model.bias.requires_grad_(False).note = log.append(1)
            raise KeyError

        with pytest.raises(KeyError):
            step(model, optimizer, log)
        torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
        assert type(model) is nn.Linear and model.training and log == [0] and not optimizer.state
        assert model.bias.requires_grad and model.bias.grad is None and not vars(model.bias)
        assert cards.allocated(0) == 0

    @plain_or_handle
    @pytest.mark.parametrize("hidden", [False, True])
    def test_an_optimiser_that_is_no_argument_steps_once(self, wrap, hidden):
        def train(step_of, wrap):
            torch.manual_seed(0)
            model = nn.Linear(4, 1)
            optimizer = torch.optim.Adam(model.parameters(), 0.1)
            box = threading.local() if hidden else types.SimpleNamespace()
            find = contextvars.ContextVar("hidden", default=optimizer) if hidden else None
            box.optimizer, given, failures = optimizer, wrap(model), [True, False] * 3

            def step(model, x):
                stepper = find.get() if hidden else box.optimizer
                model.zero_grad()
                model(x).sum().backward()
                stepper.step()
                if x.is_cuda and failures.pop(0):
                    raise torch.OutOfMemoryError("CUDA out of memory")

            for _ in range(3):
                step_of(step)(given, torch.ones(4))
            return home(given).state_dict(), optimizer.state_dict()["state"]

        expected = train(lambda step: step, lambda model: model)
        torch.testing.assert_close(train(tt.task(updates="model", on="gpu"), wrap), expected)

    @plain_or_handle
    def test_a_modules_own_way_of_moving_is_honoured(self, wrap):
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.table, self.head = nn.Embedding(4, 2), nn.Linear(2, 1)
                self.cache, self.place = types.SimpleNamespace(scale=torch.full((2,), 2.0)), "cpu"

            def _apply(self, fn):  # The table stays on the host.
                self.head._apply(fn)
                self.cache.scale = fn(self.cache.scale)
                return self

            def to(self, device):
                self.place = str(device)
                return super().to(device)

            def forward(self, ids):
                assert self.table.weight.is_cpu and self.place == str(ids.device)
                return self.head(self.table(ids.cpu()).to(self.place) * self.cache.scale)

        model, ids = Net(), torch.tensor([1, 2])
        plain, given = copy.deepcopy(model), wrap(model)
        backward(given, ids), backward.__wrapped__(plain, ids)
        torch.testing.assert_close(forward(given, ids), plain(ids))
        assert home(given).place == "cpu" and model.cache.scale.is_cpu
        torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, plain)))

    def test_state_that_an_optimiser_makes_on_the_card_comes_home(self):
        model = nn.Linear(2, 1)
        optimizer = torch.optim.ASGD(model.parameters())
        step = tt.task(lambda m, o: (m.bias.sum().backward(), o.step()), updates=("m", "o"))
        step.options(on="gpu")(model, optimizer)
        assert optimizer.state[model.bias]["step"].is_cpu and cards.allocated(0) == 0

    def test_a_failure_after_coming_home_undoes_nothing(self):
        model, log = nn.Linear(2, 1), []

        @tt.task(updates=("model", "log"), split="x", combine=lambda parts: 1 / 0, on="gpu")
        def step(model, log, x):
            log.append(model(x).sum().backward())

        with pytest.raises(ZeroDivisionError):
            step(model, log, torch.ones(3, 2))
        assert log == [None] and model.bias.grad == 3

    def test_map_does_not_copy_the_parameters_of_a_handle(self):
        model = nn.Linear(2, 1)
        clip = tt.task(lambda x, model, weights: None, updates="model", on="gpu")
        with pytest.raises(tt.TrimtabError, match="or neither"):
            next(clip.map([1], model=tt.data(model), weights=list(model.parameters())))

    def test_forgetting_updates_is_caught_when_gradients_exist_already(self):
        model = nn.Linear(2, 1)
        backward(model, torch.ones(2))
        with pytest.raises(tt.TrimtabError, match="updates='model'"):
            backward.options(updates=())(model, torch.ones(2))

    @plain_or_handle
    @pytest.mark.parametrize("start", ["cpu", "cuda:0"])
    def test_a_recurrent_layer_that_packs_its_weights_as_cudnn_does(self, wrap, start, monkeypatch):
        @torch.no_grad()
        def pack(rnn):
            weights = rnn._flat_weights
            if weights[0].is_cuda:
                flat = torch.cat([weight.flatten() for weight in weights])
                for weight, part in zip(
                    weights, flat.split([w.numel() for w in weights]), strict=True
                ):
                    weight.set_(part.view_as(weight))

        monkeypatch.setattr(nn.RNNBase, "flatten_parameters", pack)
        model, x = nn.GRU(2, 2), torch.ones(3, 2)
        plain, given = copy.deepcopy(model), wrap(model.to(start))
        halve = tt.task(lambda m: m.bias_hh_l0.data.mul_(0.5).dim(), updates="m", on="cuda:0")
        for _ in range(2):
            halve(given), halve.__wrapped__(plain)
            torch.testing.assert_close(forward(given, x), plain(x))
        torch.testing.assert_close(home(given).cpu().state_dict(), plain.state_dict())

    def test_an_argument_with_a_history_stays_where_its_gradients_can_flow(self):
        encoder, head = nn.Linear(2, 2), nn.Linear(2, 1)
        through = tt.task(lambda head, h: head(h).sum().backward(), updates=("head", "h"))
        through(head, encoder(torch.ones(2)))
        assert encoder.weight.grad is not None
        with pytest.raises(tt.TrimtabError, match="`h` is to be updated, but was computed"):
            through.options(on="gpu")(head, encoder(torch.ones(2)))
        head.product = head.weight * 2  # Its own weights are no history.
        backward(head, torch.ones(2))

    def test_pieces_do_not_work_on_copies_behind_a_captured_list(self, caplog):
        model, x = nn.Linear(2, 1), torch.randn(500, 2)
        weights = list(model.parameters())

        @tt.task(updates="model", split="x", combine="sum")
        def clipped(model, x):
            scratch(0.5 * len(x), tt.device())
            model(x).sum().backward()
            nn.utils.clip_grad_norm_(weights, 1)

        clipped(model, x)
        assert nn.utils.get_total_norm([w.grad for w in weights]) == pytest.approx(1)
        assert "`weights` refers to the original" in caplog.text


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        self.last = super().forward(x) * self.calls + getattr(self, "last", 0)
        return self.last


def refers_to_itself(how):
    model = nn.Linear(2, 2)
    reference, helper = weakref.ref(model), types.SimpleNamespace(model=model)
    weights = {"closure": lambda: model.bias, "weakref": lambda: reference().bias}
    model.bias_of = weights.get(how) or types.MethodType(lambda own: own.model.bias, helper)
    model.register_forward_hook(lambda module, _, y: y + module.bias_of())
    return model


class TestReads:
    @plain_or_handle
    @pytest.mark.parametrize("on", ["gpu", "any", "cpu"])
    @pytest.mark.parametrize("how", ["calls", "map"])
    def test_state_in_attributes_is_kept_in_order(self, wrap, on, how):
        model, xs, task = Counting(2, 2), torch.randn(12, 2), forward.options(on=on)
        plain, given = copy.deepcopy(model), wrap(model)
        got = list(task.map(xs, model=given)) if how == "map" else [task(given, x) for x in xs]
        torch.testing.assert_close(got, [forward.__wrapped__(plain, x) for x in xs])
        assert home(given).calls == 12
        torch.testing.assert_close(model.last, plain.last)

    @pytest.mark.two_gpus
    def test_state_that_shows_too_late_is_reported(self, caplog):
        model = tt.data(Counting(2, 2))
        for future in [forward.options(on="gpu").submit(model, torch.ones(2)) for _ in range(8)]:
            future.result()
        assert "keeps state as it runs" in caplog.text

    def test_a_cache_that_is_filled_once_does_not_end_replication(self):
        class Cached(nn.Linear):
            def forward(self, x):
                if not hasattr(self, "mask"):
                    self.mask = torch.ones_like(x)
                return super().forward(x) * self.mask

        model, where = Cached(2, 2), tt.task(lambda m, x: (m(x).dim(), tt.device())[1])
        where(model, torch.ones(2))
        assert model.mask.is_cpu and where.submit(model, torch.ones(2)).result() != "cpu"

    @pytest.mark.parametrize("how", ["closure", "weakref", "helper"])
    def test_a_plain_model_that_cannot_be_copied_never_moves_while_its_caller_runs(self, how):
        model, x = refers_to_itself(how), torch.ones(2)
        expected, address = model(x).detach(), model.weight.data_ptr()
        placed = tt.task(lambda m, x: (m(x).detach(), tt.device()))
        future = placed.options(on="cuda:0").submit(model, x)
        assert future.done() and model.weight.is_cpu
        results = [future.result(), placed.options(on="cuda:0")(model, x)]
        counters = Counters()
        for result in placed.options(on="cuda:0").map([x] * 3, m=model):
            assert model.weight.is_cpu
            results.append(result)
        assert counters.h2d_bytes == 24 + 3 * x.nbytes and counters.d2h_bytes == 3 * x.nbytes
        results.append(placed.submit(model, x).result())
        assert [place for _, place in results] == ["cuda:0"] * 5 + ["cpu"]
        torch.testing.assert_close([y for y, _ in results], [expected] * 6)
        assert model.weight.data_ptr() == address
        eventually(lambda: cards.allocated(0) == 0)

    def test_threads_take_turns_with_such_a_model(self):
        model, x, results = refers_to_itself("closure"), torch.ones(2), []
        expected = model(x).detach()

        def work(on):
            results.extend(forward.options(on=on)(model, x) for _ in range(15))

        places = ["cpu", "gpu", "gpu", f"cuda:{cards.count() - 1}"]
        threads = [threading.Thread(target=work, args=(on,)) for on in places]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        torch.testing.assert_close(results, [expected] * 60)

    @plain_or_handle
    def test_its_pieces_take_turns_too(self, wrap):
        model, x = refers_to_itself("weakref"), torch.randn(400, 2)

        @tt.task(split="x", on="gpu")
        def hungry(model, x):
            scratch(0.5 * len(x), tt.device())
            return model(x).detach()

        expected, given = model(x).detach(), wrap(model)
        torch.testing.assert_close(hungry(given, x), expected)
        assert home(given).weight.is_cpu

    def test_a_failed_reader_in_place_harms_nobody(self):
        handle = tt.data(refers_to_itself("closure"))
        assert forward.submit(handle, torch.ones(3)).exception() is not None
        assert forward(handle, torch.ones(2)).shape == handle.get().bias.shape

    def test_a_replica_follows_what_the_program_changes(self):
        model, x = nn.Sequential(nn.Linear(2, 2), nn.Dropout(1.0)), torch.ones(2)
        handle, counters = tt.data(model), Counters()
        edits = [
            model.eval,
            lambda: model[0].register_forward_hook(lambda module, _, y: y + 1),
            lambda: model.load_state_dict({k: v + 1 for k, v in model.state_dict().items()}),
            lambda: model.append(nn.Linear(2, 3)),
            lambda: model[1].train(),
        ]
        for edit in edits:
            for _ in range(6):
                torch.testing.assert_close(forward(handle, x), model(x))
            edit()
            torch.testing.assert_close(forward(handle, x), model(x))
        assert counters.h2d_bytes == 35 * x.nbytes + 2 * 24 + 36

    @pytest.mark.parametrize(
        "edit",
        [
            lambda m: m.weight.data.copy_(m.weight + 1),
            lambda m: setattr(m.weight, "data", m.weight.data + 1),
            lambda m: m.weight.detach().numpy().__imul__(2),
            lambda m: m.scale.__setitem__(0, m.scale[0] + 1),
            lambda m: setattr(m, "scale", [m.scale[0] + 1]),
            tt.task(lambda m: m.weight.data[1, 17].add_(1).dim(), updates="m", on="cpu"),
        ],
    )
    def test_a_replica_follows_writes_that_no_counter_sees(self, edit):
        model, x = nn.Linear(64, 4), torch.ones(64)
        model.scale = [1.0]
        model.register_forward_hook(lambda module, _, y: y * module.scale[0])
        handle = tt.data(model)
        for _ in range(8):
            torch.testing.assert_close(forward(handle, x), model(x))
            edit(model)

    def test_what_a_body_ties_to_a_replica_does_not_reach_the_original(self, caplog):
        def lazily(model, x):
            if not hasattr(model, "helper"):
                model.helper = types.SimpleNamespace(model=model)
            return model.helper.model(x).detach()

        model, x = nn.Linear(2, 2), torch.ones(2)
        torch.testing.assert_close(tt.task(lazily, on="gpu")(model, x), model(x))
        assert not hasattr(model, "helper") and "dropped" in caplog.text
        torch.testing.assert_close(tt.task(lazily)(model, x), model(x))
        assert model.helper.model is model

    def test_the_readers_of_an_updated_handle_may_be_anywhere_at_once(self):
        handle, reading, go_on = tt.data(nn.Linear(2, 2)), threading.Event(), threading.Event()
        backward(handle, torch.ones(2))

        @tt.task(on="cuda:0")
        def slow(model):
            reading.set()
            go_on.wait(10)
            return model.weight.grad.sum(), model.weight.is_cuda

        first = slow.submit(handle)
        reading.wait(10)
        total = tt.task(lambda m: m.weight.grad.numpy().sum().item(), on="cpu")(handle)
        go_on.set()
        assert first.result() == (pytest.approx(total), True)
        assert handle.get().weight.is_cpu


class TestBetweenCalls:
    def test_the_program_may_step_the_optimiser_itself(self):
        def train(task_on, wrap):
            torch.manual_seed(0)
            model = nn.Linear(4, 1)
            given, optimizer = wrap(model), torch.optim.Adam(model.parameters(), 0.1)
            for on in ["cuda:0"] * 8 + ["cpu", "cuda:0", f"cuda:{cards.count() - 1}"]:
                task_on(on)(given, torch.ones(4))
                nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
                optimizer.zero_grad()
            return home(given).state_dict(), optimizer.state_dict()["state"]

        expected = train(lambda on: backward.__wrapped__, lambda model: model)
        torch.testing.assert_close(train(lambda on: backward.options(on=on), tt.data), expected)

    def test_writes_that_no_counter_sees_reach_the_next_update(self):
        model = nn.Linear(2, 1, bias=False)
        handle, weight = tt.data(model), tt.task(lambda m: m.weight.sum().item(), updates="m")
        for value, on in enumerate(["cuda:0", "cpu", "cuda:0", "cuda:0"]):
            forward.options(on=on)(handle, torch.ones(2))
            model.weight.data.fill_(value)
            assert weight.options(on="cuda:0")(handle) == 2 * value
            model.state_dict()

    def test_weights_that_are_swapped_in_for_a_while_are_not_overwritten(self):
        model, average = nn.Linear(2, 1, bias=False), torch.full((1, 2), 100.0)
        handle = tt.data(model)
        backward(handle, torch.ones(2))
        live, model.weight.data = model.weight.data, average
        assert forward(handle, torch.ones(2)) == 200
        model.weight.data = live
        assert torch.equal(handle.get().weight, live.cpu()) and (average == 100).all()

    def test_a_state_dict_has_the_models_own_tensors_on_the_host(self):
        model, x = nn.Linear(2, 2), torch.ones(2)
        handle, address = tt.data(model), model.bias.data_ptr()
        for _ in range(8):
            backward(handle, x)
        assert model.bias.is_cuda
        state = model.state_dict()
        assert state["bias"].data_ptr() == address
        state["bias"].data.fill_(5), state["weight"].zero_()
        backward(handle, x)
        assert model.bias.is_cuda and forward(handle, x).tolist() == [5, 5]

    def test_copies_and_pickles_of_a_model_on_a_card_do_not_need_trimtab(self):
        model, file = nn.Linear(2, 2), io.BytesIO()
        handle = tt.data(model)
        backward(handle, torch.ones(2))
        torch.save(model, file)
        assert b"trimtab.backends" not in file.getvalue()
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert twin.state_dict()["bias"].is_cuda and model.bias.is_cuda
        assert not handle.get()._state_dict_pre_hooks

    def test_a_new_layer_and_a_model_moved_by_hand_are_taken_along(self):
        model = nn.Sequential(nn.Linear(2, 2))
        handle = tt.data(model)
        for edit in (lambda: model.append(nn.Linear(2, 2)), model.cpu, lambda: None):
            for _ in range(6):
                backward(handle, torch.ones(2))
            edit()
        assert all(p.is_cpu and p.grad.is_cpu for p in handle.get().parameters())

    def test_the_object_itself_may_be_passed_while_its_handle_has_it_on_a_card(self):
        model = nn.Linear(2, 2)
        handle = tt.data(model)
        backward(handle, torch.ones(2))
        assert tt.task(lambda m: m.weight.grad + 0)(model).is_cpu
        backward(handle, torch.ones(2))
        bias = tt.data(model.bias.requires_grad_(False))
        tt.task(lambda x: x.fill_(3).dim(), updates="x", on="cpu").submit(bias)
        assert tt.task(lambda m: m.bias.tolist(), on="gpu")(handle) == [3, 3]

    @pytest.mark.emulator
    def test_no_write_is_lost_to_an_eviction(self):
        x = floats(2, 0.0)
        handle, bump = tt.data(x), tt.task(lambda x: x.add_(1).dim(), updates="x", on="gpu")
        with tt.Runtime(gpus=1, gpu_memory=5 * UNIT):
            bump(handle)
            emulator.set_bandwidth(0, "20MB/s")
            rival, writes = tt.task(torch.sum, on="gpu").submit(floats(4)), 1
            while x.is_cuda:
                x.data.add_(1)
                writes += 1
                time.sleep(0.01)
            emulator.set_bandwidth(0, "12GB/s")
            rival.result()
        assert type(x) is torch.Tensor and set(x.tolist()) == {writes}

    @pytest.mark.parametrize("through_data", [False, True])
    def test_a_step_written_by_hand_survives_another_threads_evictions(self, through_data):
        model, done = nn.ParameterList([floats(0.5, 0.0) for _ in range(3)]), threading.Event()
        handle, rival = tt.data(model), tt.task(torch.sum, on="gpu")

        @tt.task(updates="model", on="gpu")
        def ones(model):
            for weight in model:
                weight.grad = torch.ones_like(weight)

        def crowd():
            while not done.wait(0.003):
                rival(floats(6))

        with tt.Runtime(gpus=1, gpu_memory=8 * UNIT), torch.no_grad():
            (thread := threading.Thread(target=crowd)).start()
            for _ in range(20):
                ones(handle)
                for weight in model:
                    if through_data:
                        weight.data -= 2 * weight.grad
                    else:
                        weight -= 2 * weight.grad
            done.set()
            thread.join()
        assert {value for weight in model for value in weight.unique().tolist()} == {-40}
