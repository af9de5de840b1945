"""The programs that wrote the samples of checkpoints with loaders and attributes. Do not edit."""

import numpy as np
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import trimtab as tt


def epochs(folder, stop=None):
    """Cut off at 6, it left `checkpoint-epochs-1` and `checkpoint-batches-1`."""
    loader = StatefulDataLoader(range(8), batch_size=2)
    model = torch.nn.Linear(1, 1)
    model.register_buffer("mask", torch.ones(1), persistent=False)
    torch.nn.init.zeros_(model.bias)
    grown = torch.zeros(0)
    state = {"loader": loader, "model": model, "grown": grown, "seen": []}
    for _ in tt.resumable(range(3), folder, every=0, state=state):
        for batch in tt.resumable(loader, folder / "batches", every=0, state=state):
            if len(state["seen"]) == stop:
                return None
            state["seen"].append(int(batch[0]))
            model.bias.data += 1
            grown.data = torch.ones(len(grown) + 1)
    return state["seen"], model.bias.item(), len(grown)


def changes(folder, stop=None):
    """Cut off at 3, it left `checkpoint-changes-2`. With no folder, it is the plain program."""
    model, rng, grid = torch.nn.Module(), np.random.default_rng(1), np.zeros(4)
    model.calls, model.history, model.total = 0, [], torch.zeros(1)
    state = {"model": model, "rng": rng, "grid": grid, "seen": []}
    items = (int(rng.integers(100)) for _ in range(5))
    for item in tt.resumable(items, folder, every=0, state=state) if folder else items:
        if model.calls == stop:
            return None
        model.calls += 1
        model.total += item
        model.history.append(model.total.clone())
        state.setdefault("part", grid[1:3])[:] += item
        state["child"] = rng.spawn(1)[0]
        state["seen"].append((rng.random(), state["child"].random()))
    return state["seen"], grid.tolist(), [each.item() for each in model.history]
