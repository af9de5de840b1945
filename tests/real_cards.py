"""Real cards, made to look as small as the tests need. See cards.py."""

import collections
import contextlib
import functools
import gc
import os
import subprocess
import sys
import types

import pytest
import timed_kernel
import torch

from trimtab.backends.torch.backend import TorchBackend
from trimtab.backends.torch.buffers import Transfer
from trimtab.backends.torch.staging import Channel

#: Small workspaces, and no TF32. `full_size` starts programs without these.
SETTINGS = {
    "CUBLAS_WORKSPACE_CONFIG": ":16:8",
    "CUBLASLT_WORKSPACE_SIZE": "128",
    "NVIDIA_TF32_OVERRIDE": "0",
}

#: For each line of its input, it holds all of a card but that many bytes.
_NEIGHBOUR = """
import sys, torch
gpu, held = int(sys.argv[1]), []
for line in sys.stdin:
    while torch.cuda.mem_get_info(gpu)[0] < int(line) and held:
        held.pop()
        torch.cuda.empty_cache()
    # In halves, so that what is given back later is not much more than was asked for.
    while (spare := torch.cuda.mem_get_info(gpu)[0] - int(line)) >= 2 << 20:
        size = spare // 2 >> 21 << 21 if spare >= 20 << 20 else 1 << 20
        try:
            held.append(torch.empty(size, dtype=torch.uint8, device=gpu))
        except torch.OutOfMemoryError:
            break
    print(flush=True)
"""


class RealCards:
    def __init__(self, size):
        os.environ.update(SETTINGS)
        if torch.cuda.device_count() > 2:  # Counting does not start CUDA.
            visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[:2])
        self._size = size
        self._neighbours = {}
        self._copied = collections.Counter()
        self._count_copies("upload", "h2d_bytes")
        self._count_copies("download", "d2h_bytes")
        self._count_inline_copies()
        sys.modules["trimtab_emulator"] = _NoEmulator("trimtab_emulator")
        torch.testing.assert_close = _allowing_for_kernels(torch.testing.assert_close)

    def full_size(self):
        """What to put before a command that is to see a card as a user's program would."""
        return ["env", *(word for name in SETTINGS for word in ("-u", name))]

    def count(self):
        return torch.cuda.device_count()

    def occupy(self, gpu, nbytes):
        """Have another process leave this one `nbytes` less than its small card."""
        if nbytes:
            self.leave_free(gpu, max(0, self._size - nbytes - torch.cuda.memory_reserved(gpu)))
        elif (neighbour := self._neighbours.pop(gpu, None)) is not None:
            neighbour.communicate()

    def leave_free(self, gpu, nbytes):
        if gpu not in self._neighbours:
            command = [sys.executable, "-c", _NEIGHBOUR, str(gpu)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            self._neighbours[gpu] = subprocess.Popen(command, **pipes)
        neighbour = self._neighbours[gpu]
        print(nbytes, file=neighbour.stdin, flush=True)
        assert neighbour.stdout.readline(), "the process that fills the card has failed"

    def stats(self, gpu):
        """Those of the emulator's counters that can be had, for this process alone."""
        stats = torch.cuda.memory_stats(gpu)
        return _Stats(
            ooms=stats["num_ooms"],
            allocations=stats["num_device_alloc"],
            peak_bytes=stats["reserved_bytes.all.peak"],
            **{way: self._copied[gpu, way] for way in ("h2d_bytes", "d2h_bytes")},
        )

    def allocated(self, gpu):
        torch._C._cuda_clearCublasWorkspaces()  # They count as tensors, and are never freed.
        return torch.cuda.memory_allocated(gpu)

    def busy(self, seconds):
        timed_kernel.busy(seconds)

    @contextlib.contextmanager
    def clean(self):
        gpus = range(self.count())
        timed_kernel.cycles_per_second()
        if any(map(self.allocated, gpus)):
            gc.collect()
        torch.cuda.empty_cache()
        for gpu in gpus:
            total = torch.cuda.mem_get_info(gpu)[1]
            torch.cuda.set_per_process_memory_fraction((self._size + 0.5) / total, gpu)
            torch.cuda.reset_peak_memory_stats(gpu)
        yield

    def release(self):
        for gpu in list(self._neighbours):
            self.occupy(gpu, 0)

    def _count_copies(self, method, counter):
        """Only trimtab's own copies are counted, once each has been queued or has arrived."""
        copy = getattr(Channel, method)

        def counting(channel, pairs, **options):
            copy(channel, pairs, **options)
            nbytes = sum(on_device.nbytes for on_device, _ in pairs)
            self._copied[channel.stream.device_index, counter] += nbytes

        setattr(Channel, method, counting)

    def _count_inline_copies(self):
        """Those of an inline call use no channel."""
        copy, lend, download = Transfer.copy, TorchBackend.lend, TorchBackend.download

        def count(source, made):
            if made is not None and source.is_cuda != made.is_cuda:
                on_card, counter = (made, "h2d_bytes") if made.is_cuda else (source, "d2h_bytes")
                self._copied[on_card.device.index, counter] += on_card.nbytes
            return made

        def copying(transfer, source, device, *, inference=False):
            made = copy(transfer, source, device, inference=inference)
            is_direct = transfer.order == "inline" and isinstance(source, torch.Tensor)
            has_called_itself = inference != torch.is_inference_mode_enabled()
            return count(source, made) if is_direct and not has_called_itself else made

        def lending(backend, source, device):
            made, version = lend(backend, source, device)
            return count(source, made), version

        Transfer.copy, TorchBackend.lend = copying, lending
        TorchBackend.download = lambda backend, x, device: count(x, download(backend, x, device))


class _Stats(dict):
    def __missing__(self, name):
        pytest.skip(f"only the emulator counts {name}")


class _NoEmulator(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *_, **__: pytest.skip(f"needs the emulator's {name}")


def _allowing_for_kernels(assert_close):
    """The default tolerances suit two results of one kernel. A GPU's are not the CPU's."""

    @functools.wraps(assert_close)
    def wider(actual, expected, **options):
        is_double = getattr(actual, "dtype", None) is torch.float64
        assert_close(
            actual, expected, **({} if is_double else {"rtol": 1e-4, "atol": 1e-4}) | options
        )

    return wider
