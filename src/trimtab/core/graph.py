"""Dependencies, inferred from whose results a task takes and which data it reads and updates."""

from trimtab.core.model import DONE, Datum, Task


def link(task: Task) -> None:
    """Put `task` after everything earlier in the program that it conflicts with."""
    for producer in task.inputs:
        producer.consumers += 1
        if producer.state is not DONE:
            producer.successors.append(task)
            task.blockers += 1
    for use in task.uses:
        datum = use.datum
        datum.pending += 1
        if task.sums and _contribute(task, datum):
            continue
        if datum.fences and not use.writes and _pass_fences(task, datum):
            continue
        if use.writes and datum.readers:
            # The readers already follow the last writer.
            for reader in datum.readers:
                reader.successors.append(task)
            task.blockers += len(datum.readers)
            datum.readers = {}
        elif datum.writer is not None:
            datum.writer.successors.append(task)
            task.blockers += 1
        if use.writes:
            if not task.work.devices:
                datum.fences[task] = datum.writer
            datum.writer = task
            datum.updates += 1
        else:
            datum.readers[task] = None


def _contribute(task: Task, datum: Datum) -> bool:
    """Put `task` between the two ends of its sum on `datum`. False if it contributes to none."""
    for total in task.sums:
        if total.datum is datum:
            if total.merge is task:
                datum.sum = total
                return False
            datum.updates += 1
            task.successors.append(total.merge)
            total.merge.blockers += 1
            if total.head.state is not DONE:
                total.head.successors.append(task)
                task.blockers += 1
            return True
    return False


def _pass_fences(task: Task, datum: Datum) -> bool:
    """Order a nested task that reads `datum` before the fences that may be waiting for it.

    Say the program submits `parent(h)` and calls `h.get()`, and then `parent` submits `child(h)`.
    The fence of `get` waits for `parent`, which waits for `child`. If `child` waited for the fence,
    all three would deadlock. So `child` goes before each fence that was submitted after one of its
    ancestors. False if there is no such fence, and `task` is to be linked as usual.
    """
    fence, writer = None, datum.writer
    while writer in datum.fences and writer.blockers and _follows_ancestor(writer, task):
        fence, writer = writer, datum.fences[writer]
    if fence is None:
        return False
    task.successors.append(fence)
    fence.blockers += 1
    if writer is not None and writer.state is not DONE:
        writer.successors.append(task)
        task.blockers += 1
    return True


def _follows_ancestor(fence: Task, task: Task) -> bool:
    while task.parent is not None and task.parent is not fence.parent:
        task = task.parent.task
    return task.parent is fence.parent and task.order < fence.order


def unlink(task: Task, ready: list[Task]) -> None:
    """Forget a finished task, and add the successors that it has unblocked to `ready`."""
    task.state = DONE
    for producer in task.inputs:
        producer.consumers -= 1
    for use in task.uses:
        datum = use.datum
        datum.pending -= 1
        datum.uses_since_move += 1
        if not use.writes:
            datum.readers.pop(task, None)
            continue
        datum.updates -= 1
        if datum.fences:
            datum.fences.pop(task, None)
        if datum.writer is task:
            datum.writer = None
        if datum.cause is None and not (task.awaited or use.reads_in_place):
            datum.cause = task.cause
    for successor in task.successors:
        successor.blockers -= 1
        if not successor.blockers:
            ready.append(successor)
    # A future may outlive its task, and must not keep the graph around it alive.
    task.inputs = task.uses = ()
    task.successors.clear()


def inherited_failure(task: Task) -> BaseException | None:
    """The error of a failed input of `task`, or of a failed update of its data."""
    for producer in task.inputs:
        if producer.cause is not None:
            return producer.cause
    for use in task.uses:
        if use.datum.cause is not None:
            return use.datum.cause
    return None
