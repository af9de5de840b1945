"""What the tests of graphs share."""

from concurrent.futures import Future

import trimtab as tt


def either(function, **options):
    """A task whose body serves NumPy's arrays on the CPU, and tensors on a card."""
    task = tt.task(function, **options)
    task.variant("cuda")(function)
    return task


def on(task, gpu):
    return task.options(on=f"cuda:{gpu}")


class Gate(Future):
    """An argument that holds its task back until the block ends."""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.set_result(None)
