"""Three ways of running out of memory, beside three libraries that shrink the batch.

Each attempt is a process of its own on a fresh emulated card, and trimtab then runs again with
its history. The figure is the number of failed allocations.
"""

import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import trimtab_emulator as emulator

CARD_MIB = 64
ROWS = 8192
CASES = ("batch too big", "model too big", "memory taken mid-run")


def forward(model: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
    return model(x).sum(1)


def with_trimtab(model: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
    import trimtab as tt

    return tt.task(forward, split="x")(model, x)


def batched(wrap: Callable[..., Callable[[], Any]]) -> Callable[..., torch.Tensor]:
    """The loop that a user of these libraries writes. `wrap` gives it its batch size."""

    def run(model: torch.nn.Module, x: torch.Tensor) -> Any:
        def loop(batch_size: int) -> torch.Tensor:
            model.cuda()
            return torch.cat([forward(model, part.cuda()).cpu() for part in x.split(batch_size)])

        return wrap(loop)()

    return run


def accelerate(loop: Any) -> Any:
    from accelerate.utils import find_executable_batch_size

    return find_executable_batch_size(loop, starting_batch_size=ROWS)


def toma(loop: Any) -> Any:
    from toma import toma

    return toma.batch(loop, initial_batchsize=ROWS)


def torch_max_mem(loop: Any) -> Any:
    from torch_max_mem import maximize_memory_utilization

    return lambda: maximize_memory_utilization()(loop)(batch_size=ROWS)


CONTENDERS = {
    "trimtab": with_trimtab,
    "accelerate": batched(accelerate),
    "toma": batched(toma),
    "torch-max-mem": batched(torch_max_mem),
}


@torch.no_grad()
def attempt(contender: str, case: str) -> str:
    model = torch.nn.Sequential(torch.nn.Linear(16, 8192), torch.nn.ReLU())
    if case == "model too big":
        model.register_buffer("table", torch.zeros(CARD_MIB << 18))
    x = torch.randn(ROWS, 16)
    expected = torch.cat([forward(model, part) for part in x.split(512)])
    finished = []
    model.register_forward_hook(lambda *_: finished.append(None))

    def intrude(*_: object) -> None:
        if case == "memory taken mid-run" and len(finished) == 2:
            torch.cuda.empty_cache()
            emulator.occupy(0, CARD_MIB << 20)  # It takes all that is free, or that becomes so.

    model.register_forward_pre_hook(intrude)
    try:
        torch.testing.assert_close(CONTENDERS[contender](model, x), expected)
        outcome = "done"
    except (RuntimeError, MemoryError):
        outcome = "FAILED"
    return f"{outcome} after {emulator.stats(0)['ooms']}"


def main() -> None:
    launcher = Path(sys.executable).with_name("trimtab-emulate")
    command = [str(launcher), "--memory", f"{CARD_MIB}MiB", "--", sys.executable, __file__]
    print(f"{'failed allocations (emulated)':32}", *(f"{name:16}" for name in CONTENDERS), "again")
    for case in CASES:
        with tempfile.TemporaryDirectory() as home:
            outcomes = [
                subprocess.check_output(
                    [*command, contender, case], env={**os.environ, "TRIMTAB_HOME": home}, text=True
                ).strip()
                for contender in (*CONTENDERS, "trimtab")
            ]
        print(f"{case:32}", *(f"{outcome:16}" for outcome in outcomes))


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        logging.disable(logging.WARNING)
        print(attempt(*sys.argv[1:]))
