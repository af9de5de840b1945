"""A file far bigger than the card, with copy in, kernel and copy out equally long.

Run it on four emulated cards. The bus is slow, so that two cores can stand in for four GPUs.
"""

import logging
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch
import trimtab_emulator
from harness import Result

import trimtab as tt

SLOW_RATE, FAST_RATE = 25e6, 1e9
CARD = torch.cuda.get_device_properties(0).total_memory

peak_rss = 0


@tt.task(split="x", updates="x", on="gpu")
def increment(x: np.ndarray, rate: float) -> None:
    x += 1


@increment.variant("cuda")
def _(x: torch.Tensor, rate: float) -> None:
    global peak_rss
    peak_rss = max(peak_rss, psutil.Process().memory_info().rss)
    torch.cuda._sleep(int(x.nbytes / rate * 1e9))
    x[:1].add_(1)  # Only a row, since the emulator would do the arithmetic on the host's cores.


def stream(nbytes: int, gpus: int, rate: float) -> tuple[float, int]:
    """Seconds, and the most memory that the process held."""
    global peak_rss
    peak_rss = 0
    for gpu in range(gpus):
        trimtab_emulator.set_bandwidth(gpu, rate)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "data"
        with path.open("wb") as file:
            for _ in range(nbytes >> 20):
                file.write(bytes(1 << 20))
        data = np.memmap(path, np.float32, "r+").reshape(-1, 1024)
        start = time.perf_counter()
        with tt.Runtime(gpus=gpus):
            increment(data, rate)
        seconds = time.perf_counter() - start
        assert data[0, 0] == 1
        return seconds, peak_rss


if __name__ == "__main__":
    logging.getLogger("trimtab").setLevel(logging.ERROR)
    stage = 10 * CARD / SLOW_RATE
    one, _ = stream(10 * CARD, 1, SLOW_RATE)
    times = f"{one:.2f} s", f"one stage: {stage:.2f} s"
    print(Result("10 times the card (emulated)", *times, one / stage, at_most=1.15))
    less, more = (stream(n * CARD, 1, FAST_RATE)[1] for n in (10, 100))
    sizes = f"{more >> 20} MiB", f"at 10 times: {less >> 20} MiB"
    print(Result("host memory at 100 times (emulated)", *sizes, more / less, at_most=1.1))
    four, _ = stream(10 * CARD, 4, SLOW_RATE)
    times = f"{four:.2f} s", f"on one: {one:.2f} s"
    print(Result("10 times, on 4 cards (emulated)", *times, one / four, at_least=3.5))
