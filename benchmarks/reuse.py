"""Bytes uploaded for graphs that overfill a card, but are submitted in an order that reuses it.

The peer is the same program waiting for each task, so that it runs in exactly that order. The
runtime is capped, and the bytes come from its trace, so any card will do, emulated or real.
"""

import tempfile
from pathlib import Path

import graphs
import torch
from harness import Result, card_label

import trimtab as tt
from trimtab.simulator.files import Workload
from trimtab.trace import reading

TILE_BYTES = 1 << 20
#: Each graph, and the tiles that the card has room for. The kernel takes one more as it works.
CASES = {
    "a wavefront": (graphs.wavefront(48, 8), 12),
    "a blocked product": (graphs.blocked_product(9, 3), 22),
    "chains": (graphs.chains(48, 8), 12),
}


@tt.task(updates="updated", on="gpu")
def kernel(updated: list[torch.Tensor], read: list[torch.Tensor]) -> None:
    updated[0].copy_(updated[0] + 1)
    torch.cuda._sleep(1_000_000)


def uploaded(workload: Workload, tiles: int, *, waits: bool) -> int:
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder) / "run.trace"
        with tt.Runtime(gpus=1, gpu_memory=tiles * TILE_BYTES, trace=trace):
            data = {
                name: tt.data(torch.zeros(size * TILE_BYTES // graphs.TILE, dtype=torch.uint8))
                for name, size in workload.data_bytes.items()
            }
            for step in workload.tasks:
                updated, read = ([data[n] for n in names] for names in (step.updates, step.reads))
                future = kernel.submit(updated, read)
                if waits:
                    future.result()
        copies = reading.read(str(trace)).copies
    return int(copies.nbytes[copies.source == 0].sum())


if __name__ == "__main__":
    for name, (workload, tiles) in CASES.items():
        in_order, free = (uploaded(workload, tiles, waits=waits) for waits in (True, False))
        sizes = f"{free >> 20} MiB", f"in order: {in_order >> 20} MiB"
        print(Result(f"uploads for {name} ({card_label()})", *sizes, free / in_order, at_most=1.2))
