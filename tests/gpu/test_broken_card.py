"""An error that poisons a card lasts for the process, so each test has a process of its own."""

import pytest
from support import run, script

pytestmark = pytest.mark.gpu

PRELUDE = """
        import pytest, torch, trimtab as tt, trimtab_emulator as emulator

        def poison(gpu, after=0):
            emulator.fail_kernels(gpu, "illegal_address", after=after)
"""


def test_work_with_its_inputs_goes_on_and_the_rest_fails(tmp_path):
    source = """
        bump = tt.task(lambda x: x.add_(1).sum().item(), updates="x")
        where = tt.task(lambda x: (x * 2, tt.device())[1])
        only_there, also_home = tt.data(torch.ones(4)), tt.data(torch.ones(4))
        bump.options(on="cuda:0")(only_there)
        where.options(on="cuda:0")(also_home)

        poison(0)
        with pytest.raises(torch.AcceleratorError):
            where.options(on="cuda:0")(torch.ones(4))

        assert bump.options(on="gpu")(also_home) == 8
        assert set(where.options(on="gpu").map([torch.ones(4)] * 8)) == {"cuda:1"}
        with pytest.raises(torch.AcceleratorError):
            bump(only_there)
        with pytest.raises(torch.AcceleratorError):
            only_there.get()
        with tt.Runtime(), pytest.raises(tt.DoesNotFit, match="no working GPU"):
            where.options(on="cuda:0")(torch.ones(4))

        poison(1)
        plain = torch.ones(4)
        assert bump(plain) == plain.sum() == 8
    """
    command = script(tmp_path, PRELUDE + source, card="8MiB", gpus=2)
    assert "cuda:0 is no longer used" in run(command).stderr


def test_a_stream_finishes_on_the_other_card(tmp_path):
    source = """
        x = torch.zeros(10_000_000)
        poison(0, after=10)
        tt.task(lambda x: x.add_(1).add_(1), split="x", updates="x", on="gpu")(x)
        assert (x == 2).all()
    """
    command = script(tmp_path, PRELUDE + source, card="8MiB", gpus=2)
    assert "cuda:0 is no longer used" in run(command).stderr


#: Breaks the card that a download is from, just as the first bytes of an update reach `on_host`.
BREAKS_WHILE_WRITING = """
        import threading, numpy as np
        from trimtab.backends.torch import host_copies

        once = threading.Lock()

        def copy_and_break(target, source, copy=host_copies.copy):
            copy(target, source)
            if np.may_share_memory(target, on_host) and once.acquire(blocking=False):
                poison(torch.cuda.current_device())
                with pytest.raises(torch.AcceleratorError):
                    torch.ones(1, device="cuda")

        def increment(x):
            x += 1

        host_copies.copy = copy_and_break
        task = tt.task(increment, updates="x", on="gpu")
        task.variant("cuda")(increment)
"""


@pytest.mark.parametrize(
    ("array", "split", "card"),
    [
        ("torch.zeros(10_000_000)", "x", "16MiB"),
        ("np.zeros((2500, 4000), 'f4')", "x", "16MiB"),
        ("torch.zeros(3, 699_000)", None, "64MiB"),  # Nearly 8 MiB, and a buffer for each row.
    ],
)
def test_a_small_update_arrives_whole_though_the_card_breaks(tmp_path, array, split, card):
    source = f"""
        on_host = np.asarray(x := {array})
        task.options(split={split!r})(x)
        assert (x == 1).all() and once.locked()
    """
    run(script(tmp_path, PRELUDE + BREAKS_WHILE_WRITING + source, card=card, gpus=2))


def test_a_big_update_that_is_cut_short_says_so(tmp_path):
    source = """
        on_host = np.asarray(x := torch.zeros(10_000_000))
        with pytest.raises(tt.TrimtabError, match="half applied") as caught:
            task(x)
        assert x.unique().tolist() == [0, 1] and "gpu_memory" not in str(caught.value)
    """
    run(script(tmp_path, PRELUDE + BREAKS_WHILE_WRITING + source, card="128MiB", gpus=2))


def test_an_update_that_has_reached_another_card_is_not_applied_again(tmp_path):
    source = """
        from trimtab.backends.torch import copies

        def copy_and_break(target, source, copy=copies._copy_between_cards):
            copy(target, source)
            if target.device.index == 1:
                poison(0)
                with pytest.raises(torch.AcceleratorError):
                    torch.ones(1, device="cuda:0")

        copies._copy_between_cards = copy_and_break
        x, y = torch.zeros(100_000), torch.zeros(100_000, device="cuda:1")
        task = tt.task(lambda x, y: torch._foreach_add_([x, y], 1), updates=("x", "y"))
        with pytest.raises(tt.TrimtabError, match="half applied"):
            task.options(on="cuda:0")(x, y)
        assert (x == 0).all() and (y == 1).all()
    """
    run(script(tmp_path, PRELUDE + source, card="64MiB", gpus=2))
