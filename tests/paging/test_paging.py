"""`tt.paging`: what moves, when, and what the program sees of it."""

import copy
import io
import itertools
import logging
import multiprocessing
import pickle
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import trimtab_emulator as emulator
from cards import CARD, REAL, UNIT, cards
from support import eventually, run, script
from torch import nn

import trimtab as tt
from trimtab import pager
from trimtab.pager import pages

pytestmark = pytest.mark.gpu
#: A square float matrix of this side takes one unit.
SIDE = 2880 if REAL else 512


def filled(count, units=4, device="cuda"):
    return [torch.full((units * UNIT // 4,), float(i), device=device) for i in range(count)]


def values(tensors):
    """Each must hold one value throughout."""
    ranges = [torch.aminmax(each) for each in tensors]
    assert all(low == high for low, high in ranges)
    return [low.item() for low, _ in ranges]


def is_out(tensor):
    return pager.is_out(tensor.untyped_storage())


def evict(*tensors):
    pager.evict(each.untyped_storage() for each in tensors)
    assert all(map(is_out, tensors))


def layers(count):
    return nn.Sequential(*(nn.Linear(SIDE, SIDE) for _ in range(count)))


def test_more_than_the_card_holds():
    with pytest.raises(torch.OutOfMemoryError):
        filled(32)
    with tt.paging():
        tensors = filled(32)
        views = [each[5:] for each in tensors]
        for each in tensors:
            each += 1
        assert values(views) == list(range(1, 33))
        assert all(each.device == torch.device("cuda", 0) for each in tensors)


def test_nothing_moves_while_there_is_room():
    before = pager.figures()
    with tt.paging():
        assert values(filled(8)) == list(range(8))
    assert pager.figures() == before


def test_leaving_brings_back_what_fits():
    with tt.paging(gpu_memory=16 * UNIT):
        tensors = filled(10)
        assert torch.cuda.memory_reserved() <= 16 * UNIT
    assert not any(map(is_out, tensors))
    with pytest.raises(torch.OutOfMemoryError):
        filled(10)
    assert values(tensors) == list(range(10))


def test_what_does_not_fit_stays_usable_after_leaving():
    with tt.paging():
        tensors = filled(24)
    assert any(map(is_out, tensors))
    assert values([each * 2 for each in tensors]) == list(range(0, 48, 2))


def test_tensors_from_before_are_paged():
    tensors = filled(14)
    with tt.paging():
        more = filled(2, units=24)
        assert values(tensors + more) == [*range(14), 0, 1]


def test_a_sudden_need_in_backward_after_a_quiet_stretch(same_when_paged):
    def program():
        model = nn.Sequential(*(nn.Sequential(nn.Tanh(), nn.Dropout()) for _ in range(12)))
        scale = torch.ones(SIDE, device="cuda", requires_grad=True)
        for rows in [4] * 20 + [SIDE]:
            model(torch.randn(rows, SIDE, device="cuda") * scale).sum().backward()
        return scale.grad.cpu()

    same_when_paged(program, share=1 / 2)


def test_a_custom_autograd_function(same_when_paged):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            context.square = x * x
            return (context.square * x).tanh_()

        @staticmethod
        def backward(context, grad):
            return grad * context.square.cos() + context.saved_tensors[0]

    def program():
        y = x = torch.randn(SIDE, SIDE, device="cuda", requires_grad=True)
        for _ in range(16):
            y = Cube.apply(y)
        y.sum().backward()
        return x.grad.cpu()

    same_when_paged(program)


@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}], ids=["foreach", "fused"])
def test_operators_that_name_a_whole_model(same_when_paged, options):
    def program():
        model = layers(10).cuda()
        optimiser = torch.optim.AdamW(model.parameters(), **options)
        scaler, norms = torch.amp.GradScaler(), []
        for batch in torch.randn(3, 8, SIDE).cuda():
            scaler.scale(model(batch).square().sum()).backward()
            scaler.unscale_(optimiser)
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True).item())
            scaler.step(optimiser)
            scaler.update()
            optimiser.zero_grad()
        return norms, [each.detach().cpu() for each in model.parameters()]

    same_when_paged(program)


def test_a_list_with_one_odd_item_rounds_as_the_whole_would(same_when_paged):
    def program():
        a, b = ([torch.randn(SIDE, SIDE).cuda() for _ in range(12)] for _ in range(2))
        b[-1] = b[-1].t()
        torch._foreach_addcdiv_(a, b, b[::-1], 0.3)
        return [each.cpu() for each in (*a, *torch._foreach_norm([*a, b[0][::2]]))]

    same_when_paged(program)


def test_threads_from_before_and_after_share_a_model():
    def work(model, seed):
        x = torch.randn(4, SIDE, generator=torch.Generator().manual_seed(seed)).cuda()
        with torch.no_grad():
            return [model(x).cpu() for _ in range(3)][-1]

    model = layers(24).cuda()
    with ThreadPoolExecutor(1) as early, ThreadPoolExecutor(2) as late:
        expected = [early.submit(work, model, seed).result() for seed in range(3)]
        with tt.paging(gpu_memory=12 * UNIT):
            got = [pool.submit(work, model, i) for i, pool in enumerate((early, late, late))]
            assert all(map(torch.equal, (each.result() for each in got), expected))
            early.submit(lambda: [each.data.zero_() for each in model.parameters()]).result()
            assert not work(model, 0).any()


def test_side_streams():
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    with tt.paging(gpu_memory=20 * UNIT):
        tensors = filled(10)
        for stream, other in [(side, main), (main, side)] * 2:
            stream.wait_stream(other)
            with torch.cuda.stream(stream):
                for each in tensors:
                    cards.busy(0.001)
                    each += 1
        assert values(tensors) == list(range(4, 14))


@pytest.mark.two_gpus
def test_two_cards():
    with tt.paging(gpu_memory=16 * UNIT):
        first = filled(8, device="cuda:0")
        second = [each.to("cuda:1") + 1 for each in first]
        for a, b in zip(first, second, strict=True):
            a.copy_(b * 2)
        assert values(first + second) == [*range(2, 18, 2), *range(1, 9)]


def saved_and_loaded(model, **options):
    file = io.BytesIO()
    torch.save(model, file, **options)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    "duplicate",
    [
        saved_and_loaded,
        pytest.param(
            lambda model: saved_and_loaded(model, _use_new_zipfile_serialization=False),
            marks=pytest.mark.hardware,
        ),
        pytest.param(lambda model: pickle.loads(pickle.dumps(model)), marks=pytest.mark.hardware),
        copy.deepcopy,
    ],
    ids=["save", "old-save", "pickle", "deepcopy"],
)
def test_copies_of_a_model_that_is_partly_out(duplicate):
    original = layers(12)
    original[1].weight = original[0].weight
    with tt.paging(gpu_memory=6 * UNIT):
        twin = duplicate(copy.deepcopy(original).cuda())
        assert twin[1].weight is twin[0].weight and twin[0].weight.is_cuda
        for got, expected in zip(twin.parameters(), original.parameters(), strict=True):
            assert torch.equal(got.cpu(), expected)


def test_resizing_what_is_out():
    with tt.paging():
        a, b = filled(2)
        count = a.numel()
        evict(a, b)
        a.resize_(2 * count)[count:] = 0
        b.untyped_storage().resize_(0)
        assert values(filled(20)) == list(range(20))
        b.untyped_storage().resize_(4 * count)
        b.fill_(7)
        evict(a, b)
        assert values([a, b]) == [0, 7]


@pytest.mark.parametrize("swap", [pages.swap_memory, pages.swap_pointers])
def test_growing_what_would_be_used_where_it_is(monkeypatch, swap):
    monkeypatch.setattr("trimtab.pager.moves.swap_memory", swap)
    with tt.paging(gpu_memory=24 * UNIT):
        addressed, emptied, source = filled(3)
        count = source.numel()
        evict(addressed, emptied.resize_(0))
        addressed.data_ptr()
        addressed.resize_(2 * count).fill_(5)
        torch.cat([source, source], out=emptied)
        big = torch.ones(8 * count, device="cuda")
        results = [torch.add(big, 2, out=source.resize_(0)), big.resize_(9 * count).fill_(4)]
        assert values([addressed, emptied, *results]) == [5, 2, 3, 4]
        assert [each.numel() // count for each in (addressed, emptied, *results)] == [2, 2, 8, 9]


@pytest.mark.parametrize("moves", range(1, 7))
def test_ctrl_c_during_a_move_waits_for_its_end(monkeypatch, moves):
    counter = itertools.count(1)

    def swap_and_interrupt(a, b):
        pages.swap_memory(a, b)
        if next(counter) == moves:
            signal.raise_signal(signal.SIGINT)

    with tt.paging(gpu_memory=16 * UNIT):
        tensors = filled(8)
        monkeypatch.setattr("trimtab.pager.moves.swap_memory", swap_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            for each in tensors:
                each *= 1
        for each in tensors * 3:
            each += 100
        assert values(tensors) == list(range(300, 308))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_an_observer_of_quantisation_counts_once(same_when_paged):
    def program():
        observer = torch.ao.quantization.FusedMovingAvgObsFakeQuantize().cuda()
        results = [observer(torch.randn(UNIT // 4).cuda() * i) for i in range(1, 24)]
        return observer.activation_post_process.max_val.item(), [x.sum().item() for x in results]

    same_when_paged(program, share=1 / 6)


def test_a_forked_child_does_not_wait_for_the_parents_thread():
    with tt.paging(), ThreadPoolExecutor(1) as pool:
        [tensor] = filled(1)
        pool.submit(pager._pager.lock.acquire).result()
        try:
            child = multiprocessing.get_context("fork").Process(target=tensor.data_ptr)
            child.start()
            child.join(20)
            child.kill()
        finally:
            pool.submit(pager._pager.lock.release).result()
    assert child.exitcode == 0


def test_one_object_for_two_blocks():
    block = tt.paging(gpu_memory=16 * UNIT)
    for _ in range(2):
        with block:
            assert values(filled(20)) == list(range(20))
        assert not pager.pages_process()


def test_an_operator_too_big_for_the_card_runs_on_the_cpu_with_one_warning(caplog):
    host = torch.randn(10 * SIDE, SIDE)
    with tt.paging(gpu_memory=8 * UNIT), caplog.at_level(logging.WARNING, "trimtab"):
        big = host.cuda()
        results = [torch.atan2(big, big + 1) for _ in range(2)]
        big.mul_(2)
        assert big.is_cuda and all(each.is_cuda for each in results)
        torch.testing.assert_close(results[1].cpu(), torch.atan2(host, host + 1))
        assert torch.equal(big.cpu(), host * 2)
    said = [each.getMessage() for each in caplog.records if "atan2" in each.getMessage()]
    assert len(said) == 1 and "runs on the CPU" in said[0]


def test_a_small_slice_of_a_big_tensor_runs_on_the_card():
    host = torch.randn(10 * SIDE, SIDE)
    expected = host[:8].cuda().sin().cpu()
    with tt.paging(gpu_memory=8 * UNIT):
        assert torch.equal(host.cuda()[:8].sin().cpu(), expected)
        assert "aten::sin" not in pager.figures().on_cpu


def test_draws_too_big_for_the_card_are_still_the_cards():
    torch.manual_seed(1)
    expected = [torch.randn(size, SIDE, device="cuda").cpu() for size in (10 * SIDE, 1)]
    torch.manual_seed(1)
    with tt.paging(gpu_memory=8 * UNIT):
        got = [torch.randn(size, SIDE, device="cuda").cpu() for size in (10 * SIDE, 1)]
    assert all(map(torch.equal, got, expected))


def test_a_full_host_is_an_ordinary_error_and_loses_nothing(monkeypatch):
    before = pager.figures().downloaded

    def limit():
        return 20 * UNIT - (pager.figures().downloaded - before), "this test's limit"

    tensors = []
    with tt.paging(gpu_memory=16 * UNIT):
        pager.watch(host_room=limit)
        try:
            with pytest.raises(torch.OutOfMemoryError, match="would exceed this test's limit"):
                for i in range(20):
                    tensors.append(torch.full((UNIT,), float(i), device="cuda"))
            assert len(tensors) > 5
            assert [each[-1].item() for each in tensors] == list(range(len(tensors)))
        finally:
            pager.watch(host_room=lambda: (1 << 60, "none"))


def test_a_size_that_no_host_has_is_refused():
    with tt.paging(), pytest.raises(torch.OutOfMemoryError, match="machine or cgroup"):
        torch.zeros(1 << 44, device="cuda")


def test_other_errors_pass_through():
    with tt.paging(gpu_memory=16 * UNIT):
        tensors = filled(8)
        with pytest.raises(RuntimeError, match="must match the size"):
            tensors[0] + tensors[1][1:]


def test_a_thread_that_never_pages():
    with tt.paging():
        tensors = filled(20)
        evict(*tensors[-4:])
        with pager.never():
            assert values(tensors) == list(range(20))
            with pytest.raises(torch.OutOfMemoryError):
                filled(8)


def sweeps(model, count):
    """The bytes uploaded in each forward pass."""
    x, moved = torch.ones(1, SIDE, device="cuda"), []
    with torch.no_grad():
        for _ in range(count):
            before = pager.figures().uploaded
            model(x).sum().item()
            moved.append(pager.figures().uploaded - before)
    return moved


def repeat_forward_passes():
    with tt.paging(gpu_memory=32 * UNIT):
        model = layers(64).cuda()
        sweeps(model, 5)
        before = pager.figures()
        assert max(sweeps(model, 3)) < 1.25 * 32 * UNIT
        assert pager.figures().downloaded - before.downloaded < 8 * UNIT


def test_a_repeating_program_uploads_little_more_than_what_does_not_fit(tmp_path):
    """In a new process, since the room for pages depends on what earlier tests have left."""
    source = f"""
        import runpy, sys
        sys.path[:] = {sys.path!r}
        runpy.run_path({__file__!r})["repeat_forward_passes"]()
    """
    run(script(tmp_path, source))


def test_it_takes_the_room_that_a_neighbour_leaves():
    cards.occupy(0, CARD - 20 * UNIT)
    with tt.paging():
        model = layers(32).cuda()
        assert sweeps(model, 3)[-1] > 8 * UNIT
        cards.occupy(0, 0)
        eventually(lambda: sweeps(model, 1) == [0])


@pytest.mark.emulator
@pytest.mark.parametrize("after", range(6))
def test_a_second_try_draws_and_counts_once(after):
    def program():
        torch.manual_seed(0)
        norm, x = nn.BatchNorm1d(SIDE).cuda(), torch.randn(64, SIDE).cuda()
        yield
        y = nn.functional.dropout(norm(x)) + torch.poisson(x.abs())
        yield y, norm.running_mean, torch.rand(3, device="cuda")

    expected = list(program())[-1]
    with tt.paging():
        next(steps := program())
        emulator.fail_allocations(0, after=after * 2)
        assert all(map(torch.equal, next(steps), expected))


@pytest.mark.emulator
@pytest.mark.parametrize("library", ["cublas", "cudnn"])
def test_a_library_that_cannot_allocate(library):
    with tt.paging():
        [x] = filled(1)
        emulator.fail_kernels(0, library)
        assert values([x + 1]) == [1]


def test_the_exchange_of_pointers_for_torch_2_11(monkeypatch):
    monkeypatch.setattr("trimtab.pager.moves.swap_memory", pages.swap_pointers)
    with tt.paging(gpu_memory=16 * UNIT):
        assert values([each + 1 for each in filled(8)]) == list(range(1, 9))


def test_a_bare_call_with_no_compiler(tmp_path):
    source = f"""
        import threading, torch, trimtab as tt
        def train():
            torch.manual_seed(0)
            block = lambda: [torch.nn.Linear({SIDE}, {SIDE}), torch.nn.BatchNorm1d({SIDE})]
            model = torch.nn.Sequential(*(x for _ in range(8) for x in block())).cuda()
            optimiser = torch.optim.Adam(model.parameters())
            for x in torch.randn(2, 16, {SIDE}).cuda():
                (torch.nn.functional.dropout(model(x)) % 2 + 1).sum().backward()
                optimiser.step()
            print(sum(each.cpu().double().sum().item() for each in model.state_dict().values()))
        train()
        tt.paging({12 * UNIT})
        torch.cuda.reset_peak_memory_stats()
        thread = threading.Thread(target=train)
        thread.start(), thread.join()
        assert torch.cuda.max_memory_reserved() <= {12 * UNIT}
    """
    done = run(script(tmp_path, source), CXX="no-such-compiler")
    plain, paged = done.stdout.split()
    assert plain == paged and "install g++" in done.stderr


@pytest.mark.emulator
def test_it_does_nothing_with_a_torch_that_has_no_cuda(tmp_path):
    source = """
        import torch, trimtab as tt
        with tt.paging("1GiB"):
            print(torch.backends.cuda.is_built(), torch.ones(2).sum().item())
    """
    assert run(["env", "-i", *script(tmp_path, source)]).stdout == "False 2.0\n"


def test_a_bad_size_is_refused_before_anything_starts():
    with pytest.raises(ValueError, match="gpu_memory"):
        tt.paging("lots")
    assert not pager.pages_process()
