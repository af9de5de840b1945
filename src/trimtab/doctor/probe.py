"""Measures one card, in a process that has no other.

Each step is announced before it begins, so that one that never ends can be named.
"""

import math
import multiprocessing
import os
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

from trimtab.backends.torch import cuda
from trimtab.devices import errors, visible
from trimtab.doctor import host, metrics
from trimtab.doctor.metrics import Metric

#: Steps that give no figure.
START, FILL, WAITS = "starting CUDA", "filling host buffers", "waiting for a kernel"

#: In each round, a step is repeated for this long.
_STEP_S = 0.01
_LAUNCHES = 100
_LEAD_CYCLES = 2_000_000
#: Matrices grow until their product takes this long, so that launching it is no part of the time.
_FIRST_SIDE, _PRODUCT_S = 256, 0.002
#: About 25 ms. A wait spins if it uses more than this share of a core; a loaded host gives little.
_WAIT_CYCLES, _SPINNING = 40_000_000, 0.15
#: A card in exclusive mode says this to all but its first user.
_TAKEN = "busy or unavailable"


def serve(pipe: Connection, selector: str | None, cores: list[int], buffer_bytes: int) -> None:
    """Start CUDA, then measure for as many seconds as each message says."""
    threading.Thread(target=_end_with_parent, daemon=True).start()
    if selector is not None:
        os.environ[visible.VARIABLE] = selector
    host.keep_to(cores)

    def tell(*message: object) -> None:
        pipe.send((time.monotonic(), *message))  # It may be read much later.

    try:
        probe = _Probe(tell, buffer_bytes)
        while True:
            tell("idle")
            probe.measure(pipe.recv())
    except Exception as error:
        text = str(error).strip().partition("\n")[0] or type(error).__name__
        no_room = errors.is_gpu_out_of_memory(error) or errors.is_host_out_of_memory(error)
        tell("refused" if no_room or _TAKEN in text else "error", text)


def list_cards(pipe: Connection) -> None:
    """Ask CUDA itself, which a process that forks afterwards may not."""
    threading.Thread(target=_end_with_parent, daemon=True).start()
    cards = [cuda.card(index) for index in range(cuda.count())]
    pipe.send([(card.name, card.uuid, card.total) for card in cards])


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


class _Probe:
    def __init__(self, tell: Callable[..., None], buffer_bytes: int) -> None:
        self._tell, self._nbytes = tell, buffer_bytes
        self._side, self._most_side = _FIRST_SIDE, math.isqrt(buffer_bytes // 4)
        self._has_waited = False
        tell("step", START)
        torch.cuda.mem_get_info()
        self._stream = torch.cuda.current_stream()
        tell("step", metrics.ALLOCATION.name)
        self._source = self._buffer(device="cuda")
        tell("step", metrics.ALLOCATION.name)
        self._target = self._buffer(device="cuda")
        tell("step", START)
        self._source.fill_(0.5)
        self._multiply(8)  # Loads cuBLAS, while the other cards do too.
        self._finish()

    def measure(self, seconds: float) -> None:
        """In rounds, so that a passing disturbance spoils only some readings of each figure."""
        deadline = time.monotonic() + seconds
        self._tell("step", metrics.PINNING.name)
        pinned = self._buffer(pin_memory=True)
        self._tell("step", FILL)
        paged = self._buffer().copy_(pinned.zero_())
        card, nbytes = self._target, self._nbytes
        steps: dict[Metric, Callable[[], float]] = {
            metrics.LAUNCH: lambda: self._on_host(self._launch) / _LAUNCHES,
            metrics.MATRIX: self._matrix_speed,
            metrics.PINNED_UP: lambda: nbytes / self._on_card(card.copy_, pinned, True),
            metrics.PINNED_DOWN: lambda: nbytes / self._on_card(pinned.copy_, card, True),
            metrics.PAGED_UP: lambda: nbytes / self._on_host(card.copy_, paged),
            metrics.PAGED_DOWN: lambda: nbytes / self._on_host(paged.copy_, card),
            metrics.ALLOCATION: lambda: self._on_host(self._allocate),
            metrics.PINNING: lambda: self._on_host(self._pin),
        }
        is_first = True
        while is_first or time.monotonic() < deadline:
            for metric, step in steps.items():
                self._tell("step", metric.name)
                until, values = time.monotonic() + _STEP_S, [step()]
                while time.monotonic() < until:
                    values.append(step())
                self._tell("figure", metric.name, metric.best_first(values)[0])
                if not is_first and time.monotonic() > deadline:
                    break
            self._tell("round")
            is_first = False
            if not self._has_waited:
                self._tell("step", WAITS)
                # A coarse CPU clock can charge a whole tick to one wait that slept.
                blocking = all(self._spins(self._finish) for _ in range(2))
                self._tell("waits", self._spins(self._stream.synchronize), blocking)
                self._has_waited = True

    def _buffer(self, **options: Any) -> torch.Tensor:
        return torch.empty(self._nbytes // 4, dtype=torch.float32, **options)

    def _finish(self) -> None:
        cuda.mark(self._stream).synchronize()

    def _on_card(self, work: Callable[..., object], *arguments: object) -> float:
        # The card is held up while the host queues the work, so that the host's time is left out.
        torch.cuda._sleep(_LEAD_CYCLES)
        start = cuda.mark(self._stream, timed=True)
        work(*arguments)
        end = cuda.mark(self._stream, timed=True)
        end.synchronize()
        return max(float(start.elapsed_time(end)) / 1e3, 1e-9)

    def _on_host(self, work: Callable[..., object], *arguments: object) -> float:
        """For work that has ended when it returns."""
        start = time.perf_counter()
        work(*arguments)
        return time.perf_counter() - start

    def _launch(self) -> None:
        one = self._target[:1]
        for _ in range(_LAUNCHES):
            one.fill_(1)
        self._finish()

    def _multiply(self, side: int) -> None:
        square, product = (t[: side * side].view(side, side) for t in (self._source, self._target))
        torch.mm(square, square, out=product)

    def _matrix_speed(self) -> float:
        side = min(self._side, self._most_side)
        seconds = self._on_card(self._multiply, side)
        if seconds < _PRODUCT_S:
            self._side = 2 * side
        return 2 * side**3 / seconds

    def _allocate(self) -> None:
        """From the driver and back, as a program with no pool does."""
        self._buffer(device="cuda")
        torch.cuda.empty_cache()

    def _pin(self) -> None:
        self._buffer(pin_memory=True)
        torch._C._host_emptyCache()  # Its public name is newer than the oldest supported PyTorch.

    def _spins(self, wait: Callable[[], None]) -> bool:
        torch.cuda._sleep(_WAIT_CYCLES)
        began, used = time.perf_counter(), time.thread_time()
        wait()
        return time.thread_time() - used > _SPINNING * max(time.perf_counter() - began, 0.01)
