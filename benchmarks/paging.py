"""Paging, beside accelerate's offloading, on a card that a cap makes small.

Each measurement has a process of its own. `paging.py NAME` runs one.
"""

import atexit
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable

import torch
from harness import Result, alternate, card_label
from torch import nn

import trimtab as tt
from trimtab import pager
from trimtab.units import format_size

MiB = 1 << 20
IS_REAL = card_label() == "real"
CAP = (4096 if IS_REAL else 192) * MiB
#: The width of a language model with about 30 layers in twice the cap.
WIDTH = 2304 if IS_REAL else 512


def timed(work: Callable[[], object]) -> Callable[[], float]:
    def timer() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    return timer


def steady(work: Callable[[], object], warm_up: int = 4) -> float:
    for _ in range(warm_up):
        work()
    return alternate(timed(work), rounds=3)[0]


def bus_speed() -> float:
    """Bytes a second from pinned memory."""
    host = torch.empty(CAP // 16, dtype=torch.uint8, pin_memory=True)
    card = host.cuda()
    return host.nbytes / steady(lambda: card.copy_(host, non_blocking=True), warm_up=1)


def balance_bus(nbytes: int, seconds: float) -> None:
    """Give an emulated card the bus that is hardest to hide: `nbytes` take as long as kernels."""
    if not IS_REAL:
        import trimtab_emulator

        atexit.register(trimtab_emulator.set_bandwidth, 0, int(bus_speed()))
        trimtab_emulator.set_bandwidth(0, int(nbytes / seconds))


def language_model(nbytes: int, width: int = WIDTH) -> nn.Module:
    import transformers

    layer_bytes = 4 * 13 * width * width
    config = transformers.LlamaConfig(
        vocab_size=1024,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=round(nbytes / layer_bytes),
        num_attention_heads=width // 64,
    )
    with torch.device("cuda"):
        return transformers.LlamaForCausalLM(config).eval()


def size_of(model: nn.Module) -> int:
    return sum(each.nbytes for each in model.parameters())


def tokens(rows: int, length: int) -> torch.Tensor:
    return torch.randint(1024, (rows, length), device="cuda")


def report(name: str, ours: str, peer: str, figure: float, at_most: float) -> None:
    print(Result(f"{name} ({card_label()})", ours, peer, figure, at_most=at_most))


@torch.no_grad()
def weights() -> None:
    """Forward passes of a model twice the card, whose least copying takes as long as they do."""
    import accelerate

    # The emulator's kernels run on the host's thread, so they cannot hide its work as a card's do.
    # Longer ones make that work a smaller share.
    cap, width = (CAP, WIDTH) if IS_REAL else (4 * CAP, 2 * WIDTH)
    model = language_model(2 * cap, width)
    least, ids = size_of(model) - cap, tokens(2, 256)

    def forward() -> None:
        model(ids, use_cache=False)

    if IS_REAL:
        ids = tokens(2, round(256 * least / bus_speed() / steady(forward)))
    kernels = steady(forward, warm_up=1)
    balance_bus(least, kernels)
    slower = max(kernels, least / bus_speed())
    model.cpu()
    with tt.paging(cap):
        model.cuda()
        ours = steady(forward)
        model.cpu()
    limits = {"max_memory": {0: cap * 7 // 8, "cpu": 4 * cap}}
    places = accelerate.infer_auto_device_map(
        model, no_split_module_classes=["LlamaDecoderLayer"], **limits
    )
    accelerate.dispatch_model(model, places)
    mapped = steady(forward, warm_up=1)
    accelerate.hooks.remove_hook_from_submodules(model)
    accelerate.cpu_offload(model.cpu(), torch.device("cuda", 0))
    offloaded = steady(forward, warm_up=1)
    peers = f"accelerate {mapped / slower:.2f}, {offloaded / slower:.2f}"
    report("Weights twice the card", f"{ours * 1e3:.0f} ms", peers, ours / slower, 1.2)


def generation() -> None:
    count = 16
    with tt.paging(CAP):
        model = language_model(2 * CAP)
        options = {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
        model.generate(prompt := tokens(1, 16), **options)
        before = pager.figures()
        seconds = timed(lambda: model.generate(prompt, **options))()
        each = (pager.figures().uploaded - before.uploaded) / count
    least = size_of(model) - CAP
    ours = f"{format_size(int(each))}, {seconds / count * 1e3:.0f} ms"
    report("Upload for each token", ours, f"least {format_size(least)}", each / least, 1.2)


def training() -> None:
    """Steps of AdamW whose peak is three times the card."""
    model = language_model(CAP * 2 // 5).train()
    optimiser, ids = torch.optim.AdamW(model.parameters()), tokens(24 if IS_REAL else 6, 128)

    def step() -> None:
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    kernels = steady(step, warm_up=2)
    with tt.paging(torch.cuda.max_memory_allocated() // 3):

        def moved() -> int:
            before = pager.figures()
            step()
            after = pager.figures()
            return max(after.uploaded - before.uploaded, after.downloaded - before.downloaded)

        balance_bus([moved() for _ in range(4)][-1], kernels)
        ours = steady(step, warm_up=1)
        nbytes = moved()
    copies = nbytes / bus_speed()
    peer = f"kernels {kernels * 1e3:.0f}, copies {copies * 1e3:.0f}"
    figure = ours / max(kernels, copies)
    report("Training at three times the card", f"{ours * 1e3:.0f} ms", peer, figure, 1.3)


def host_memory(times: int = 1) -> None:
    cap = (512 if IS_REAL else 48) * MiB * times
    with tt.paging(cap), torch.no_grad():
        model = language_model(2 * cap, round((1024 if IS_REAL else 320) * times**0.5 / 64) * 64)
        for _ in range(6):
            model(tokens(1, 8))
    figures = pager.figures()
    name, out = f"Host memory, {format_size(cap)} card", f"{format_size(figures.peak_out)} out"
    report(name, format_size(figures.host), out, figures.host / figures.peak_out, 1.2)


def host_memory_at_ten_times() -> None:
    host_memory(10)


_TINY = """
import sys, time, torch
from torch import nn
model = nn.Sequential(*(x for _ in range(4) for x in (nn.Linear(32, 32), nn.Tanh())))
model, x = model.cuda(), torch.ones(8, 32, device="cuda")
optimiser = torch.optim.SGD(model.parameters(), 1e-3)
for _ in sys.stdin:
    start = time.perf_counter()
    for _ in range(50):
        model(x).square().mean().backward()
        optimiser.step()
        optimiser.zero_grad()
    torch.cuda.synchronize()
    print((time.perf_counter() - start) / 50, flush=True)
"""


def tiny_kernels() -> None:
    """Training steps of a tiny model, in three programs that take turns."""
    start = "import trimtab; trimtab.paging()\n"
    variants = [("", {}), (start, {}), (start, {"CXX": "no-such-compiler"})]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    programs = [
        subprocess.Popen([sys.executable, "-c", first + _TINY], env=os.environ | more, **pipes)
        for first, more in variants
    ]

    def timer_of(program: subprocess.Popen) -> Callable[[], float]:
        def timer() -> float:
            os.write(program.stdin.fileno(), b"\n")
            return json.loads(program.stdout.readline())

        return timer

    plain, paged, uncompiled = alternate(*map(timer_of, programs), rounds=31)
    for program in programs:
        program.communicate()
    peer = f"unpaged {plain * 1e6:.0f} µs"
    report("Tiny kernels that fit", f"{paged * 1e6:.0f} µs", peer, paged / plain, 1.03)
    report(
        "The same, with no compiler", f"{uncompiled * 1e6:.0f} µs", peer, uncompiled / plain, 1.03
    )


MEASUREMENTS = [weights, generation, training, tiny_kernels, host_memory, host_memory_at_ten_times]

if __name__ == "__main__":
    if not IS_REAL:
        torch.set_num_threads(1)  # Threads that wait for each other blur the kernels' times.
    if sys.argv[1:]:
        globals()[sys.argv[1]]()
    else:
        sys.exit(max(subprocess.call([sys.executable, __file__, m.__name__]) for m in MEASUREMENTS))
