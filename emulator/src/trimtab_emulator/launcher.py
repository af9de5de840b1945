"""Starts a machine, and runs a command on it."""

import ctypes
import os
import signal
import subprocess
from pathlib import Path

from . import machine
from .build import ensure_built
from .layout import ERROR_VARIABLE, REALISTIC_VARIABLE

_FORWARDED = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
}
_PR_SET_PDEATHSIG = 1
# For --realistic. Public reports of the rate range from 1 to 17 GB/s.
_COPY_LATENCY_S, _REGISTERING_RATE = 5e-6, "8GB/s"


def start_machine(
    gpus: int, memory: int, bandwidth: int, context_memory: int, *, realistic: bool = False
) -> None:
    """Make a new machine, and set the environment that gives it to this process's children."""
    libraries = str(ensure_built())
    machine.create(libraries, gpus, memory, bandwidth, context_memory)
    for name in [name for name in os.environ if name.startswith(ERROR_VARIABLE)]:
        del os.environ[name]
    os.environ.pop(REALISTIC_VARIABLE, None)
    if realistic:
        os.environ[REALISTIC_VARIABLE] = "1"
        machine.set_registering_rate(_REGISTERING_RATE)
        for gpu in range(gpus):
            machine.set_latencies(gpu, copy=_COPY_LATENCY_S)
    _prepend_path("LD_LIBRARY_PATH", libraries)
    _prepend_path("PYTHONPATH", str(Path(__file__).parent / "boot"))


def _prepend_path(variable: str, folder: str) -> None:
    current = os.environ.get(variable)
    others = [entry for entry in current.split(os.pathsep) if entry != folder] if current else []
    os.environ[variable] = os.pathsep.join([folder, *others])


def run(command: list[str]) -> int:
    """Run the command to its end, passing signals on, and return its status as a shell would."""
    awaited = _FORWARDED | {signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it was ignored, it would never arrive
    original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    libc = ctypes.CDLL(None)

    def prepare_child() -> None:
        # The cards go with the launcher, so the command must not run on if that is killed.
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_SETMASK, original_mask)

    # Inherited descriptors, such as make's job server, stay open for the command.
    child = subprocess.Popen(command, close_fds=False, preexec_fn=prepare_child)
    while (status := child.poll()) is None:
        received = signal.sigwaitinfo(awaited)
        # The terminal sends Ctrl-C to the whole group, so the command has had it already.
        from_keyboard = received.si_code > 0 and received.si_signo != signal.SIGHUP
        if received.si_signo in _FORWARDED and not from_keyboard:
            child.send_signal(received.si_signo)
    return status if status >= 0 else 128 - status
