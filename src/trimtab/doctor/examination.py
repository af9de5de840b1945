"""The process that does the measuring. `supervision` starts it, and ends it if it overruns.

It reads an `Order` from a line of its input, and writes a line of `Progress` before each step.
"""

import importlib.util
import os
import sys
import threading
import time
from typing import BinaryIO

import msgspec

from trimtab import reporting
from trimtab.devices import nvml, system, visible
from trimtab.doctor import cards, cpu, shares, slowness
from trimtab.doctor.model import Gpu, Subject
from trimtab.doctor.supervision import ASKING_DRIVER, Order, Progress
from trimtab.errors import missing_extra

_CPU_S, _SECOND_CPU_S = 0.4, 1.5
#: NVML's utilisation looks back this far at most.
_UTILISATION_S = 1.0
_WATCH_S = 0.4


class _Examination:
    def __init__(self, order: Order, out: BinaryIO) -> None:
        self._order, self._out = order, out
        self._checkup, self._deadline = order.checkup, order.deadline
        self._shares = shares.Shares(self._checkup)

    def run(self) -> None:
        host = self._checkup.host
        self._tell(ASKING_DRIVER)
        seen = cards.list_into(self._checkup)
        self._tell("measuring the CPU")
        core = self._shares.take_core(cpu.NEEDED_BYTES)
        if core is not None:
            cpu.measure(host, core, _CPU_S)
        hidden = os.environ.get(visible.VARIABLE) is not None and not seen.slices
        if seen.cards or seen.slices or not nvml.has_driver():
            self._tell("loading PyTorch")
            if problem := self._load_torch():
                found = "the GPUs" if nvml.has_driver() else "any GPU"
                prefix = "" if nvml.has_driver() else "no NVIDIA driver answers, and "
                self._checkup.skip(f"measuring {found}", prefix + problem)
            else:
                self._examine_cards(seen)
        elif not (hidden or self._checkup.gpus):
            self._checkup.skip("measuring any GPU", "the driver shows none")
        if core is not None and self._has(_SECOND_CPU_S) and self._seems_slow(host):
            self._tell("measuring the CPU again")
            cpu.measure(host, core, _SECOND_CPU_S)
        self._shares.release()
        self._tell("")

    def _load_torch(self) -> str:
        """Why it cannot be used, if it cannot."""
        try:
            if importlib.util.find_spec("torch") is None:
                return missing_extra("using a GPU", "PyTorch", "torch")
            import torch
        except Exception as error:  # A broken installation raises all sorts.
            return f"PyTorch cannot be loaded: {error}"
        self._checkup.host.settings["PyTorch"] = str(torch.__version__)
        if not torch.version.cuda:
            return "this PyTorch is built without CUDA"
        self._checkup.host.settings["CUDA"] = torch.version.cuda
        return ""

    def _examine_cards(self, seen: visible.Visible) -> None:
        from trimtab.doctor import turns

        self._tell("starting CUDA")
        gpus = [gpu for gpu in self._checkup.gpus if not gpu.error] or self._ask_cuda()
        patients = []
        for gpu in self._shares.take_cards(gpus):
            # Before the probe starts, whose own first kernels would pass for a neighbour's.
            gpu.busy = cards.activity(gpu)
            gpu.buffer_bytes = shares.buffer_bytes(gpu)
            # CUDA gives a process only the first of its slices, and by another name.
            selector = None if seen.slices else gpu.uuid
            patients.append(turns.Patient(self._checkup, gpu, selector, self._cores_for(gpu)))
        turns.first_turns(patients, self._deadline, self._tell)
        self._tell("measuring the slow cards again")
        slow = [patient for patient in patients if self._seems_slow(patient.gpu)]
        kept = (_UTILISATION_S + _WATCH_S) * any(patient.gpu.neighbours for patient in slow)
        turns.second_turns(slow, self._deadline - kept)
        for patient in patients:
            patient.stop()
        soon = time.monotonic() + 0.5
        for patient in patients:
            patient.wait_until_gone(soon)
        self._look_for_neighbours([p.gpu for p in patients if self._seems_slow(p.gpu)])

    def _ask_cuda(self) -> list[Gpu]:
        """Add the cards that NVML does not show."""
        from trimtab.doctor import probe, turns

        _, pipe = turns.start(probe.list_cards)
        try:
            listed = pipe.recv()
        except EOFError:
            listed = []
        found = [
            Gpu(index=index, name=name, uuid=uuid, memory_bytes=total)
            for index, (name, uuid, total) in enumerate(listed)
        ]
        self._checkup.gpus += found
        if found:
            what = "reading the GPUs' state, reserving them, and looking for their other users"
            self._checkup.skip(what, "NVML does not show them")
        else:
            self._checkup.skip("measuring any GPU", "neither NVML nor CUDA shows one")
        return found

    def _cores_for(self, gpu: Gpu) -> list[int]:
        """Near the card if possible, so that each card and each run is measured alike."""
        allowed = system.cores()
        card = nvml.cards().get(gpu.uuid)
        near = [core for core in allowed if card and core in card.near] or allowed
        return [core for core in near if core in self._shares.open_cores] or near

    def _look_for_neighbours(self, slow: list[Gpu]) -> None:
        """Another program may have set to work since the cards were first looked at."""
        for gpu in slow:
            gpu.neighbours = max(gpu.neighbours, len(nvml.holders(gpu.uuid)))
        if not (shared := [gpu for gpu in slow if gpu.neighbours]):
            return
        if self._has(_UTILISATION_S):
            self._tell("looking for other users of the slow cards")
            time.sleep(_UTILISATION_S)
            until = time.monotonic() + _WATCH_S
            while time.monotonic() < until:
                for gpu in shared:
                    gpu.busy = gpu.busy or cards.activity(gpu)
                time.sleep(0.02)

    def _seems_slow(self, subject: Subject) -> bool:
        order = self._order
        return bool(slowness.evidence(subject, self._checkup, order.baseline, order.other))

    def _has(self, seconds: float) -> bool:
        return time.monotonic() + seconds < self._deadline

    def _tell(self, doing: str) -> None:
        self._out.write(msgspec.json.encode(Progress(self._checkup, doing)) + b"\n")
        self._out.flush()


def _end_with_input(fd: int) -> None:
    os.read(fd, 1)
    os._exit(1)


def main() -> None:
    out = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Libraries print.
    order = msgspec.json.decode(sys.stdin.buffer.readline(), type=Order)
    # On Windows, a library that looks at standard input as it loads would wait for the read.
    orders = os.dup(0)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    threading.Thread(target=_end_with_input, args=(orders,), daemon=True).start()
    reporting.leases_for_itself()
    _Examination(order, out).run()
    os._exit(0)  # Unloading PyTorch is slow, and a child that hangs in the driver cannot be joined.


if __name__ == "__main__":
    main()
