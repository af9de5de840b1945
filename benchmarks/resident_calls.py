"""Blocking calls on handles that are already on the card, beside the same written by hand.

The hand-written code keeps its model on the card too, and has `.cuda()` and `.cpu()` for the rest.
It shares the process, so its waits sleep as trimtab's do.
"""

import copy
import time
from collections.abc import Callable

import timed_kernel
import torch
from harness import Result, alternate, card_label

import trimtab as tt

KERNEL_S = 0.02
LAYERS = 100
#: Long enough to include what trimtab does only now and then.
ROUND_S = 1.0
ROUNDS = 7
#: The first calls upload, measure and make the optimiser's state.
WARM_UP_CALLS = 10

Call = Callable[[], object]


def seconds_per_call(call: Call) -> float:
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < ROUND_S:
        call()
        calls += 1
    return elapsed / calls


def compare(name: str, ours: Call, by_hand: Call, at_most: float | None) -> None:
    for _ in range(WARM_UP_CALLS):
        ours()
        by_hand()
    ours_s, by_hand_s = alternate(
        lambda: seconds_per_call(ours), lambda: seconds_per_call(by_hand), rounds=ROUNDS
    )
    times = f"{ours_s * 1e3:.3f} ms", f"by hand: {by_hand_s * 1e3:.3f} ms"
    print(Result(f"{name} ({card_label()})", *times, ours_s / by_hand_s, at_most=at_most))


def learn(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, x: torch.Tensor
) -> torch.Tensor:
    optimizer.zero_grad()
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    return loss.detach()


def training(width: int) -> None:
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(LAYERS)))
    for layer in model:
        # Otherwise gradients shrink layer by layer to denormals, which slow an emulated card.
        torch.nn.init.orthogonal_(layer.weight)
    resident, x = copy.deepcopy(model).cuda(), torch.randn(32, width)
    ours, theirs = (torch.optim.AdamW(each.parameters(), lr=1e-6) for each in (model, resident))
    handles = tt.data(model), tt.data(ours)
    task = tt.task(learn, updates=("model", "optimizer"), on="gpu")
    compare(
        f"AdamW, {LAYERS} layers of {width}",
        lambda: task(*handles, x),
        lambda: learn(resident, theirs, x.cuda()).cpu(),
        at_most=1.05,
    )


@torch.no_grad()
def forward(model: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
    return model(x)


@torch.no_grad()
def slow_forward(model: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
    y = model(x)
    timed_kernel.busy(KERNEL_S)
    return y


def inference(
    name: str,
    body: Callable[[torch.nn.Module, torch.Tensor], torch.Tensor],
    model: torch.nn.Module,
    x: torch.Tensor,
    at_most: float,
) -> None:
    resident, handle, task = copy.deepcopy(model).cuda(), tt.data(model), tt.task(body, on="gpu")
    compare(name, lambda: task(handle, x), lambda: body(resident, x.cuda()).cpu(), at_most)


if __name__ == "__main__":
    # An emulated card computes on the calling thread, and both sides must get as many cores.
    torch.set_num_threads(1)
    timed_kernel.cycles_per_second()
    training(width=64)
    training(width=16)  # All its state is under 1 MiB, so a snapshot precedes each step.
    inference("one tiny kernel", forward, torch.nn.Linear(8, 8), torch.randn(4, 8), at_most=5)
    layers = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(4)))
    inference("a 20 ms call", slow_forward, layers, torch.randn(32, 128), at_most=1.01)
    # Without a handle a call is never inline, so this is the cost of the scheduler's threads.
    double, one = tt.task(lambda x: x * 2, on="gpu"), torch.ones(1)
    compare("a tiny call, no handle", lambda: double(one), lambda: (one.cuda() * 2).cpu(), None)
