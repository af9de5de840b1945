"""`--intercept` on a C program: CPU use while it waits for the GPU, and the cost of a call."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import pynvml
from harness import Result

CLIENT = Path(__file__).parent.parent / "tests" / "languages" / "programs" / "client.c"
#: `make bench-gpu` has the source on its path, and no `trimtab` script.
TRIMTAB = [sys.executable, "-c", "import sys, trimtab.cli; sys.exit(trimtab.cli.main())"]
KERNEL_MS, KERNELS = 250, 4
ROUNDS = 5
SHARE_TARGET, CALL_TARGET_US = 0.02, 1.0


def measure(client: Path, *flags: str) -> tuple[float, float, float]:
    """Its share of a core in waits, and the microseconds of two kinds of call."""
    waits = [f"kernel={KERNEL_MS}", "wait"] * KERNELS
    calls = ["time-unhooked=1000000", "time-hooked=2000"] * ROUNDS
    steps = ["strict", "primary", "kernel=1", "wait", "cpu", *waits, "cpu", *calls]
    command = [*TRIMTAB, "run", "--gpus=1", *flags, str(client), "lookup", *steps]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    before, after = ([float(part) for part in line.split("/")] for line in lines if "/" in line)
    times = [float(line) * 1e6 for line in lines[-len(calls) :]]
    share = (after[0] - before[0]) / (after[1] - before[1])
    return share, statistics.median(times[::2]), statistics.median(times[1::2])


if __name__ == "__main__":
    pynvml.nvmlInit()
    name = pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0))
    label = "emulated" if "emulated" in name.lower() else "real"
    with tempfile.TemporaryDirectory() as folder:
        client = Path(folder, "client")
        subprocess.run(["cc", "-O2", CLIENT, "-o", client, "-pthread", "-ldl"], check=True)
        spinning, plain_call, plain_pair = measure(client)
        sleeping, call, pair = measure(client, "--intercept")
    name, ours, peer = (
        f"C, 250 ms kernels ({label})",
        f"{sleeping:.2%} of a core",
        f"{spinning:.0%}",
    )
    print(Result(name, ours, f"without: {peer}", sleeping, at_most=SHARE_TARGET))
    name, ours = f"C, µs more for a call, no hook ({label})", f"{call * 1e3:.1f} ns"
    peer = f"without: {plain_call * 1e3:.1f} ns"
    print(Result(name, ours, peer, call - plain_call, at_most=CALL_TARGET_US))
    print(f"cuMemAlloc and cuMemFree ({label}): {pair:.1f} µs, and {plain_pair:.1f} µs without")
