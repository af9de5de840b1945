"""What a checkpoint can hold, and that it comes back in place."""

import collections
import dataclasses
import math
import random
import re
import threading
import types

import numpy as np
import pytest
import torch
from resumable.helpers import checkpoints, contents, round_trip, run_until

import trimtab as tt

Step = collections.namedtuple("Step", "action reward")

PLAIN = [
    None,
    True,
    -0.0,
    math.nan,
    -math.inf,
    0.1 + 0.2,
    -(1 << 63) - 1,
    3 - 2j,
    "é\udc80\n",
    b"\0\xff",
    bytes(range(256)) * 3,
    bytearray(b"abc"),
    bytearray(),
    (1, (2.0, [3, "4"]), ()),
    {1: "int", "1": "text", (1, 2): "tuple", None: 0, b"k": 1.5, frozenset({1}): {}},
    {"type": "array", "id": 1},
    {1, 2, 3},
    collections.OrderedDict(b=1, a=2),
    collections.Counter("hello"),
    collections.defaultdict(list, a=[1]),
    collections.deque([Step(1, 0.5)], maxlen=3),
    np.float64(1.5),
    np.float16(0.1),
    np.bool_(True),
    np.str_("text"),
    np.str_(""),
    np.datetime64("2020-02-29"),
    torch.Size([2, 3]),
    torch.bfloat16,
]


def test_plain_values_keep_their_types(folder):
    state = dict.fromkeys([*range(len(PLAIN)), "huge"])
    values = {**dict(enumerate(PLAIN)), "huge": 7**10_000}
    fresh = dict(state)
    run_until(1, folder, state, lambda _: state.update(values))
    run_until(0, folder, fresh)
    assert fresh.pop("huge") == 7**10_000
    assert [repr(value) for value in fresh.values()] == [repr(value) for value in PLAIN]


def arrays():
    grid = np.arange(24.0).reshape(2, 3, 4)
    records = np.array([(1, [2, 3]), (4, [5, 6])], [("a", ">i2"), ("b", "f4", (2,))])
    odd = [np.array(3), np.zeros((0, 2)), np.array(["ab", "c"]), np.array([1, 2], "m8[s]")]
    return [np.asfortranarray(grid), grid.transpose(1, 2, 0), grid[:, ::-1, ::2], records, *odd]


def tensors():
    grid = torch.arange(48.0).reshape(2, 2, 3, 4)
    layouts = [grid.to(memory_format=torch.channels_last), grid[..., ::2], grid.permute(2, 0, 3, 1)]
    kinds = [grid.bfloat16() / 7, grid > 5, (grid * 1j).conj(), grid.to(torch.float8_e4m3fn)]
    return [*layouts, *kinds, torch.tensor(3), torch.zeros(0, 2), torch.eye(3).to_sparse()]


def assert_same(got, expected):
    assert (type(got), got.dtype, got.shape) == (type(expected), expected.dtype, expected.shape)
    if isinstance(got, torch.Tensor):
        assert got.layout == expected.layout
        assert got.to_dense().tolist() == expected.to_dense().tolist()
    else:
        assert got.tobytes() == expected.tobytes()


def test_arrays_and_tensors_are_restored_in_place(folder):
    targets = [*map(np.zeros_like, arrays()), *map(torch.zeros_like, tensors())]
    state = round_trip(folder, {"all": [*arrays(), *tensors()]}, {"all": list(targets)})
    for got, target, expected in zip(state["all"], targets, [*arrays(), *tensors()], strict=True):
        assert got is target
        assert_same(got, expected)


def test_arrays_and_tensors_that_the_loop_made_keep_their_layout(folder):
    state, fresh = {"all": []}, {"all": []}
    run_until(1, folder, state, lambda _: state["all"].extend([*arrays(), *tensors()]))
    run_until(0, folder, fresh)
    for got, expected in zip(fresh["all"], state["all"], strict=True):
        assert_same(got, expected)
    assert fresh["all"][0].flags.f_contiguous and fresh["all"][0].flags.owndata
    assert fresh["all"][len(arrays())].is_contiguous(memory_format=torch.channels_last)


def test_a_view_is_restored_through_to_its_base(folder):
    base = np.zeros((4, 4))
    round_trip(folder, {"corner": np.ones((2, 2))}, {"corner": base[:2, ::2]})
    assert base.sum() == 4 and base[1, 2] == 1


def test_arrays_that_cannot_be_written_to(folder):
    def make(value):
        with torch.inference_mode():
            inferred = torch.full((2,), value)
        wide = torch.tensor([value]).expand(3)
        return {"frozen": np.broadcast_to(value, 3), "wide": wide, "inferred": inferred}

    state = round_trip(folder, make(1.0), make(0.0))
    assert [float(value.sum()) for value in state.values()] == [3, 3, 2]


@dataclasses.dataclass
class Stats:
    best: float
    totals: np.ndarray


class Tally:
    def __init__(self, *seen):
        self.seen = list(seen)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen.clear()
        self.seen.extend(state["seen"])


def test_containers_and_objects_are_restored_in_place(folder):
    def make(n):
        return {
            "history": [0.5] * n,
            "nested": {"seen": set(range(n)), "pair": (Tally(*range(n)), np.full(2, n))},
            "stats": Stats(n, np.full(3, n)),
            "options": types.SimpleNamespace(rate=n),
            "counts": collections.defaultdict(lambda: 7, dict.fromkeys(range(n), 1)),
        }

    fresh = make(0)
    before, totals, (tally, array) = dict(fresh), fresh["stats"].totals, fresh["nested"]["pair"]
    round_trip(folder, make(2), fresh)
    assert all(fresh[name] is before[name] for name in before)
    assert fresh["history"] == [0.5, 0.5] and fresh["nested"]["seen"] == {0, 1}
    assert tally.seen == [0, 1] and array.tolist() == [2, 2] and totals.tolist() == [2, 2, 2]
    assert (fresh["stats"].best, fresh["options"].rate) == (2, 2)
    assert (fresh["counts"][1], fresh["counts"][5]) == (1, 7)


def test_a_get_and_set_pair(folder):
    received = []
    pair = (lambda: None, received.append)
    state = round_trip(folder, {"it": (lambda: {"at": np.arange(3)}, print)}, {"it": pair})
    assert state["it"] is pair and received[0]["at"].tolist() == [0, 1, 2]


def test_two_modules_are_not_taken_for_a_pair(folder):
    saved, fresh = ({"both": (torch.nn.Linear(1, 1), torch.nn.Linear(1, 1))} for _ in range(2))
    round_trip(folder, saved, fresh)
    assert torch.equal(fresh["both"][1].weight, saved["both"][1].weight)


def test_generators(folder):
    def make(seed):
        return {
            "python": random.Random(seed),
            "numpy": np.random.default_rng(seed),
            "philox": np.random.Generator(np.random.Philox(seed)),
            "legacy": np.random.RandomState(seed),
            "torch": torch.Generator().manual_seed(seed),
        }

    def draw(state):
        normals = [state[name].normal() for name in ("numpy", "philox", "legacy")]
        return [*normals, state["python"].gauss(), torch.randn((), generator=state["torch"])]

    saved, fresh = make(1), make(2)
    run_until(3, folder, saved, lambda _: draw(saved))  # An odd number leaves a normal cached.
    run_until(0, folder, fresh)
    assert draw(fresh) == draw(saved)


def test_shapes_and_names_may_change_as_the_loop_runs(folder):
    def run(stop):
        state = {"path": np.zeros(0), "best": None, "warmup": True}

        def body(step):
            state.update(path=np.append(state["path"], step), best=torch.tensor([step]), last=step)
            state.pop("warmup", None)

        run_until(stop, folder, state, body)
        return state

    run(3)
    run(2)
    state = run(0)
    assert state.pop("path").tolist() == [0, 1, 2, 3, 4]
    assert state == {"best": torch.tensor([4]), "last": 4}


def test_an_array_that_the_loop_replaced_is_not_overwritten(folder):
    def run(stop):
        model = torch.nn.Linear(1, 1)
        state = {"model": model, "best": model.state_dict()}

        def body(step):
            torch.nn.init.constant_(model.weight, step)
            if step == 1:
                state["best"] = {name: t.clone() for name, t in model.state_dict().items()}

        run_until(stop, folder, state, body)
        return model.weight.item(), state["best"]["weight"].item()

    assert run(4) == run(0) == (3, 1)


@pytest.mark.parametrize("wrap", [lambda row: row, torch.from_numpy, tt.data])
def test_an_array_that_the_loop_moved_is_restored_into_itself(folder, wrap):
    def run(stop):
        grid = np.zeros((3, 2))
        state = {"rows": [wrap(row) for row in grid]}

        def body(step):
            state["rows"].append(row := state["rows"].pop(0))
            (row.get() if wrap is tt.data else row)[:] += step + 1

        run_until(stop, folder, state, body)
        return grid[:, 0].tolist()

    assert (run(1), run(1), run(2)) == ([1, 0, 0], [1, 2, 0], [5, 2, 3])


def test_what_the_loop_froze_or_thawed_stays_so(folder):
    def make():
        model = torch.nn.Linear(1, 1)
        model.bias.requires_grad_(False)
        return {"model": model, "x": torch.ones(1), "y": torch.ones(1, requires_grad=True)}

    def tensors(state):
        return [*state["model"].parameters(), state["x"], state["y"]]

    saved, fresh = make(), make()
    run_until(
        1, folder, saved, lambda _: [t.requires_grad_(not t.requires_grad) for t in tensors(saved)]
    )
    run_until(0, folder, fresh)
    assert [t.requires_grad for t in tensors(fresh)] == [False, True, True, False]


def test_an_optimisers_state_keeps_its_dtypes(folder):
    weights = [torch.ones(1, dtype=torch.bfloat16, requires_grad=True) for _ in range(2)]
    saved, fresh = (torch.optim.SGD([weight]) for weight in weights)
    saved.state[weights[0]].update(master=torch.tensor([1.001]), count=torch.tensor(257))
    round_trip(folder, {"opt": saved}, {"opt": fresh})
    for name, expected in saved.state[weights[0]].items():
        assert_same(fresh.state[weights[1]][name], expected)


def test_an_object_in_a_modules_extra_state(folder):
    class Noise(torch.nn.Module):
        def __init__(self, seed):
            super().__init__()
            self.rng = np.random.default_rng(seed)

        def get_extra_state(self):
            return self.rng

        def set_extra_state(self, state):
            self.rng = state

    fresh = round_trip(folder, {"it": Noise(1)}, {"it": Noise(2)})
    assert fresh["it"].rng.random() == Noise(1).rng.random()


def test_one_object_under_two_names_stays_one(folder):
    state, fresh = {"a": None, "b": None}, {"a": None, "b": None}
    run_until(1, folder, state, lambda _: state.update(dict.fromkeys("ab", np.ones(2))))
    run_until(0, folder, fresh)
    assert fresh["a"] is fresh["b"]


def test_one_list_under_two_names_may_become_two(folder):
    state, fresh = ({"a": shared, "b": shared} for shared in ([], []))
    run_until(1, folder, state, lambda _: state.update(a=[1], b=[2]))
    run_until(0, folder, fresh)
    assert fresh == {"a": [1], "b": [2]}


def test_tied_weights_are_stored_once(folder):
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256, bias=False) for _ in range(2)))
    model[1].weight = model[0].weight
    run_until(1, folder, {"model": model})
    assert checkpoints(folder)[0].stat().st_size < 1.5 * model[0].weight.nbytes


def looped():
    values = []
    values.append(values)
    return values


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"deep": [threading.Lock()]}, "state['x']['deep'][0] is of type _thread.lock"),
        (np.array([{}]), "state['x'] is an array of dtype object"),
        (np.ma.array([1]), "MaskedArray"),
        (torch.empty(1, device="meta"), "meta"),
        (torch.nn.LazyLinear(1), "state['x']['weight'] is a parameter of a lazy module"),
        (print, "(get, set) pair"),
        (looped(), "contains itself"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_saved_is_refused_before_the_first_iteration(folder, value, message):
    with pytest.raises(tt.TrimtabError, match=re.escape(message)):
        for _ in tt.resumable(range(3), folder, state={"x": value}):
            pytest.fail("the body ran")
    assert run_until(1, folder) == [0]


def test_an_object_that_a_resumed_run_would_lack_is_refused_when_saving(folder):
    state = {"late": None}
    with pytest.raises(tt.TrimtabError, match=r"state\['late'\] .* create it before the loop"):
        run_until(2, folder, state, lambda _: state.update(late=Tally()))


def test_an_object_of_another_class_is_refused_when_saving(folder):
    opt, schedules = base()["opt"], torch.optim.lr_scheduler
    state = {"lr": schedules.LinearLR(opt)}
    with pytest.raises(tt.TrimtabError, match=r"state\['lr'\] .* create it before the loop"):
        run_until(2, folder, state, lambda _: state.update(lr=schedules.StepLR(opt, 5)))


def test_a_new_group_of_parameters_is_refused_when_saving(folder):
    state = base()
    group = {"params": state["model"].parameters()}
    with pytest.raises(tt.TrimtabError, match=r"state\['opt'\] has other parameters"):
        run_until(2, folder, state, lambda _: state["opt"].add_param_group(group))


def base():
    model = torch.nn.Sequential(torch.nn.Linear(2, 3))
    return {
        "first": np.random.rand(2),
        "model": model,
        "opt": torch.optim.Adam([torch.zeros(4, requires_grad=True)]),
        "tiles": [np.zeros(2), np.zeros(2)],
        "best": random.random(),
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.pop("best"), "state['best'] is only in the checkpoint"),
        (lambda s: s.update(new=1), "state['new'] is not in the checkpoint"),
        (lambda s: s.update(best=Tally()), "state['best'] is an object with state_dict, but a pl"),
        (lambda s: s["tiles"].append(np.zeros(2)), "state['tiles'][2] is not in the checkpoint"),
        (
            lambda s: s.update(tiles=[np.zeros(2), np.zeros(3, "f4")]),
            "state['tiles'][1] is an array of float32 with shape (3,), but an array of float64 with"
            " shape (2,) in the checkpoint",
        ),
        (
            lambda s: s.update(model=torch.nn.Sequential(torch.nn.Linear(2, 4))),
            "state['model']['0.weight'] is a tensor of float32 with shape (4, 2), but",
        ),
        (
            lambda s: s["model"].append(torch.nn.Linear(3, 1)),
            "state['model']['1.bias'] is not in the checkpoint",
        ),
        (
            lambda s: s.update(opt=torch.optim.Adam([torch.zeros(5, requires_grad=True)])),
            "state['opt'].param_groups[0]['params'][0] is of shape (5,), but of shape (4,)",
        ),
        (
            lambda s: s.update(opt=torch.optim.SGD([torch.zeros(4, requires_grad=True)])),
            "(SGD), but an optimiser (Adam)",
        ),
    ],
)
def test_a_mismatch_is_refused_and_changes_nothing(folder, change, message):
    run_until(2, folder, base())
    files, state = contents(folder), base()
    change(state)
    before = repr(state), state["model"][0].bias.tolist(), random.getstate()
    with pytest.raises(tt.TrimtabError, match=re.escape(message)):
        run_until(0, folder, state)
    assert (repr(state), state["model"][0].bias.tolist(), random.getstate()) == before
    assert contents(folder) == files


def test_an_object_that_refuses_its_state_leaves_the_others_as_they_were(folder):
    def refuse(value):
        raise KeyError("no such thing")

    def make(n, setter):
        return {"array": np.full(2, n), "tally": Tally(n), "picky": (list, setter), "best": n}

    run_until(1, folder, make(1, print))
    state, numbers = make(2, refuse), (random.random(), random.getstate())
    with pytest.raises(tt.TrimtabError, match="no such thing"):
        run_until(0, folder, state)
    assert (state["array"].tolist(), state["tally"].seen, state["best"]) == ([2, 2], [2], 2)
    assert random.getstate() == numbers[1]
