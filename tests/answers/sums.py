"""Seeded backward passes that failed allocations cut into pieces, in each precision.

Whether or not its loss decomposes, each must give the plain function's loss and gradients.
"""

import copy
import random

import torch
import trimtab_emulator as emulator
from torch import nn
from torch.nn import functional as F

import trimtab as tt


def of_rows(scores, y):
    return F.cross_entropy(scores, y, reduction="none")


def contrastive(scores, y):
    z = F.normalize(scores, dim=1)
    return of_rows(z @ z.T, torch.arange(len(z), device=z.device))


#: Each gives a loss for each row. Only the first two leave the other rows out of it.
LOSSES = [
    of_rows,
    lambda scores, y: (scores[:, 0] - y).square() * (y > 0),
    contrastive,
    lambda scores, y: of_rows(scores, y) + scores.softmax(1).mean(0).square().sum() * 4,
    lambda scores, y: of_rows(scores - scores.mean(0), y),
]
#: Of the largest element: a few times the rounding of the plain function itself.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def check(seed, folder=None):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype, rows = rng.choice(list(TOLERANCES)), rng.choice([2, 3, 7, 20, 60])
    # Half precision rounds more than a weak coupling of rows changes.
    is_half = dtype.itemsize == 2
    loss_of = rng.choice(LOSSES[:2] * 2 + (LOSSES[2:3] if is_half else LOSSES[2:]))
    combine = rng.choice(["mean", "sum"])
    reduction = combine if rng.random() < 0.8 else rng.choice(["mean", "sum"])
    scale = rng.choice([1, 256]) if reduction == "mean" else 1
    is_handle = rng.random() < 0.5
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).to(dtype)
    plain, home = copy.deepcopy(model), rng.choice(["cpu", "cpu", "cuda:0"])

    def backward(model, x, y, faults, ooms):
        # The whole call runs out, and so may later runs, at any allocation.
        if x.is_cuda and (failed := emulator.stats(0)["ooms"] - ooms) < len(faults):
            emulator.fail_allocations(0, after=faults[failed])
        losses = loss_of(model(x).to(torch.promote_types(dtype, torch.float32)), y)
        loss = getattr(losses, reduction)()
        (loss * scale).backward()
        return loss.detach().to(dtype)

    task = tt.task(backward, split=("x", "y"), updates="model", combine=combine)
    with tt.Runtime(gpus=1):
        given = tt.data(model.to(home)) if is_handle else model.to(home)
        for _ in range(rng.randint(1, 2)):
            x, y = torch.randn(rows, 4).to(dtype), torch.randint(3, (rows,))
            faults = rng.choices(range(8), k=rng.randint(1, 3))
            got = task(given, x, y, faults, emulator.stats(0)["ooms"])
            agree(seed, [got], [backward(plain, x, y, [], 0)])
    agree(seed, *([weight.grad for weight in m.cpu().parameters()] for m in (model, plain)))


def agree(seed, got, expected):
    allowed = TOLERANCES[expected[0].dtype] * max(each.abs().max().item() for each in expected)
    torch.testing.assert_close(
        got, expected, rtol=0, atol=allowed, msg=lambda text: f"seed {seed}: {text}"
    )
