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
