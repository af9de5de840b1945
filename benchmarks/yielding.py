"""How long a short job waits behind a paged job that fills the card."""

import re
import subprocess
import sys
import time

from harness import TRIMTAB, Result, alternate

from trimtab.devices import nvml
from trimtab.ledger import files

#: It takes 80% of the job's memory, and times a copy of what it will have to page out.
LONG = """
import select, sys, time, torch
part = int(sys.argv[1]) // 50
parts = [torch.zeros(part, dtype=torch.uint8, device="cuda") for _ in range(40)]
host = torch.empty(part, dtype=torch.uint8, pin_memory=True)
torch.cuda.synchronize()
began = time.perf_counter()
for each in parts[:15]:
    host.copy_(each)
print(time.perf_counter() - began, torch.cuda.get_device_name(), flush=True)
while not select.select([sys.stdin], [], [], 0.02)[0]:
    parts.append(parts.pop(0).add_(1))
"""
#: The host must hold what is paged out, so a big card is made smaller by a reservation.
MOST_BYTES = 8 << 30


def main() -> None:
    card = next(iter(nvml.cards().values()))
    total = min(card.total, MOST_BYTES)
    run = ["env", f"CUDA_VISIBLE_DEVICES={card.uuid}", TRIMTAB, "run"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    rest = (nvml.free_bytes(card.uuid) or 0) - total
    commands = [[f"--gpu-memory={rest}", "sh", "-c", "echo; cat"]] * (rest > total // 16)
    commands.append(["--page", f"--gpu-memory={total}", sys.executable, "-c", LONG, str(total)])
    jobs = []
    for command in commands:
        jobs.append(subprocess.Popen([*run, *command], text=True, **pipes))
        first_line = jobs[-1].stdout.readline()
    copy_s, name = first_line.split(maxsplit=1)

    def wait() -> float:
        while not any(total in e.grant.cards.values() for e in files.read_all(files.location())):
            time.sleep(0.1)
        time.sleep(3)  # For its pages to come back.
        short = [*run, f"--gpu-memory={total // 2}", "true"]
        said = subprocess.run(short, check=True, capture_output=True, text=True).stderr
        return float(re.findall(r"queued (\S+) s", said)[0])

    try:
        (waited,) = alternate(wait, rounds=5)
    finally:
        for job in jobs:
            job.communicate("\n")
    label = "emulated" if "emulated" in name.lower() else "real"
    times = f"waited {waited:.1f} s", f"the copy: {float(copy_s):.2f} s"
    print(Result(f"a short job, seconds more ({label})", *times, waited - float(copy_s), 1))


if __name__ == "__main__":
    main()
