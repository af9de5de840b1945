"""A handle's objects on the GPUs.

The core orders copies without knowing what the next run will do with them, so an upload only fills
buffers. A run that updates the objects then moves them onto those buffers, where they stay until
they are downloaded. A run that only reads uses the objects themselves if they are there, and
otherwise a replica.

The core's idea of where they are is good enough to plan memory, and no more. The objects may have
gone home while it takes them to be on the card alone, and may still be on the card, for a run that
is reading them, when it takes the host's copy to be valid. So `open` and `drop` go by `move`.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import torch

from trimtab.backends.base import Home, Order
from trimtab.backends.torch import barrier, copies, cuda, models
from trimtab.backends.torch.arrays import is_dense, windows
from trimtab.backends.torch.buffers import Buffers, Transfer
from trimtab.backends.torch.moving import Move
from trimtab.backends.torch.pinning import Pins
from trimtab.backends.torch.replica import Replica
from trimtab.backends.torch.streams import Handoff
from trimtab.values.contents import Contents
from trimtab.values.tracked import Tracked

_HOOK_KEY = "trimtab"


class Resident:
    def __init__(
        self, tracked: Tracked | Callable[[], Tracked], home: Home, *, weights_only: bool
    ) -> None:
        """With `home.numpy`, the objects' arrays are NumPy's, and even updates go to a replica."""
        self._tracked, self._home, self._weights_only = tracked, home, weights_only
        self.move: Move | None = None
        self.pins = Pins()
        self._buffers: dict[int, Buffers] = {}
        self._replicas: dict[int, _Twins] = {}
        #: For NumPy's arrays: the device whose replica has updates that the host lacks.
        self._updated_on: int | None = None
        #: Runs that are reading the moved objects; and whether those are to go home after them.
        self._readers, self._is_wanted_home = 0, False
        #: The moved objects may differ from the memory that they left.
        self._is_written = False
        #: The thread that may be using them between its calls, and where its kernels have got to.
        self._thread: barrier.Thread | None = None
        self._handoff: Handoff | None = None
        #: The tables of hooks that have one of its own.
        self._hooked: list[dict[object, Any]] = []

    @property
    def tracked(self) -> Tracked:
        if not isinstance(self._tracked, Tracked):
            self._tracked = self._tracked()
        return self._tracked

    def buffers_on(self, device: int) -> Buffers:
        if device not in self._buffers:
            self._buffers[device] = Buffers(
                copies.device_of(device),
                "wait",
                arrays=self._home.numpy,
                piece=self._weights_only,
                lasting=True,
            )
        return self._buffers[device]

    def nbytes(self, device: int) -> int:
        if self._home.numpy and device in self._replicas:
            return self._replicas[device].tracked.whole.movable_bytes(arrays=False)
        adopted = Contents(self.move.adopted_state()).tensor_bytes if self.move else 0
        whole = self.tracked.whole
        on_host = sum(whole.seen[key].nbytes for key in whole.host_bound if key in whole.seen)
        return whole.movable_bytes(arrays=self._home.numpy) + adopted - on_host

    def latest(self, root: Any) -> Any:
        updated = self._updated()
        return root if updated is None else updated.twin(root)

    def forget_copies(self) -> None:
        """The caller may have written to the objects in ways that nothing shows."""
        with self.tracked.lock:
            self._replicas = {}
            for buffers in list(self._buffers.values()):
                buffers.clear()

    def expose(self) -> None:
        """The calling thread uses the objects between tasks."""
        self._thread = barrier.Thread.current()

    def hand_over(self, *, to_update: bool) -> None:
        """No task has the objects, and one is about to be submitted by the calling thread."""
        move = self.move
        if move is None and to_update and self._thread is not None:
            # An update must start from all that the program has written, even through `.data`.
            self.forget_copies()
        if move is not None and cuda.card(move.device.index).lost is None:
            self._handoff = Handoff([move.device.index])

    def come_home(self) -> None:
        """On the program's thread, unless a run has the objects."""
        with self.tracked.lock:
            if self.move is not None and not self._readers:
                cuda.finish(self.move.device.index)
                self._bring_home()

    def abandon(self) -> None:
        """The last handle has gone. The program may go on to use the objects in its next line."""
        if self._thread == barrier.Thread.current() and barrier.is_at_rest():
            with suppress(Exception):  # The download that the core orders next will meet it again.
                self.come_home()
                self._unhook()

    def upload(self, device: int) -> None:
        self._wait_for_caller()
        tracked = self.tracked
        tracked.refresh()
        if self.move is None and not self._weights_only:
            for array in (
                *tracked.whole.tensors,
                *(tracked.whole.arrays if self._home.numpy else ()),
            ):
                self.pins.offer(array)
        # Otherwise the objects stay as they are, and several cards can be filled at once.
        with nullcontext() if self.move is None and self._updated_on is None else tracked.lock:
            self._load(self.buffers_on(device))

    def download(self, device: int, *, has_tasks: bool) -> None:
        """`has_tasks`: some are unfinished, so the program leaves the objects alone."""
        with self.tracked.lock:
            if self._home.numpy and device in self._replicas:
                self._replicas[device].replica.write_back(self._home, arrays=True)
                self._updated_on = None
            elif self._readers:
                self._is_wanted_home = True
            else:
                self._bring_home(may_be_in_use=not has_tasks)

    def drop(self, device: int) -> None:
        try:
            if (move := self.move) is not None and move.device == copies.device_of(device):
                # The host's copy was said to be valid, so this is rare: a download has failed.
                with self.tracked.lock:
                    try:
                        if cuda.card(move.device.index).lost is None:
                            self._bring_home()
                    finally:
                        self._undo()
        finally:
            if self._updated_on == device:
                self._updated_on = None
            self._replicas.pop(device, None)
            self._buffers.pop(device, None)
            if self.move is None:
                self._unhook()

    def open(self, device: int, *, in_place: bool, order: Order) -> Opened:
        """For a run on `device`. On the host, only one that finds the objects away needs this."""
        if order != "inline":
            self._wait_for_caller()
        tracked, target = self.tracked, copies.device_of(device)
        with tracked.lock:
            if in_place and self.move is not None and self.move.device != target:
                self._bring_home()
            if order != "inline":
                tracked.refresh()
            if self.move is not None and self.move.device == target:
                self._readers += 1
                if order != "inline":
                    self._share(torch.cuda.current_stream(target))
                return Opened(self, device, order, None, self.move)
            if in_place and not device:
                return Opened(self, device, order, None, None)
            if in_place and not self._home.numpy:
                if order == "inline":
                    self.hand_over(to_update=True)
                self._replicas.pop(device, None)
                self._readers += 1
                opened = Opened(self, device, order, None, self._new_move(device))
                opened.is_new = True
                return opened
            twins = self._twins(device)
            if in_place:
                self._updated_on = device
            return Opened(self, device, order, twins, None)

    def _new_move(self, device: int) -> Move:
        self.move, self._is_written = Move(self.tracked, self.buffers_on(device), self._home), False
        if self._thread is not None:
            self._unhook()
            whole, hook = self.tracked.whole, _BeforeStateDict(self)
            self._hooked = list(map(models.state_dict_hooks, (*whole.modules, *whole.optimizers)))
            for hooks in self._hooked:
                hooks[_HOOK_KEY] = hook
        return self.move

    def _twins(self, device: int) -> _Twins:
        if self.move is not None and self._thread is not None and device:
            # A sample would not show what the program has written on a card.
            self._replicas.pop(device, None)
            self.buffers_on(device).clear()
        twins, tracked = self._replicas.get(device), self.tracked
        # A replica of NumPy arrays may hold updates, so it is kept until the core drops it.
        if twins is None or not (self._home.numpy or twins.is_like(tracked)):
            del twins
            self._replicas.pop(device, None)
            buffers = self.buffers_on(device) if device else Buffers(copies.HOST, "wait")
            self._load(buffers)
            twins = _Twins(tracked, buffers)
            if device:
                self._replicas[device] = twins
            if self._home.numpy:
                buffers.clear()  # So that an array which a body replaces is freed.
        return twins

    def _updated(self) -> Replica | None:
        twins = None if self._updated_on is None else self._replicas.get(self._updated_on)
        return None if twins is None else twins.replica

    def _load(self, buffers: Buffers) -> None:
        """From wherever the latest values are, which may be another card."""
        if (updated := self._updated()) is not None and not buffers.current():
            [array], transfer = self.tracked.roots, Transfer()  # Only a lone one is forwarded.
            data = transfer.copy(updated.twin(array), buffers.device)
            transfer.flush()
            buffers.put(array, data)
        buffers.load([self.tracked.whole])
        buffers.protect()

    def _wait_for_caller(self) -> None:
        for handoff in (self._home.handoff, self._handoff):
            if handoff is not None:
                handoff.wait()

    def _caller_streams(self, index: int) -> set[torch.cuda.Stream]:
        """Those on which the program may use the objects between tasks."""
        streams = self._handoff.streams() if self._handoff else []
        return {torch.cuda.default_stream(index), *streams}

    def _share(self, stream: torch.cuda.Stream) -> None:
        """Tensors made on one stream may be freed while the kernels of another still use them."""
        if self.move is not None and self._thread is not None:
            card = cuda.card(self.move.device.index)
            for tensor in filter(is_dense, self.move.tensors()):
                card.record(tensor, stream)

    def _bring_home(self, *, may_be_in_use: bool = False) -> None:
        if (move := self.move) is None:
            return
        self._wait_for_caller()
        is_unchanged = not self._is_written and self._thread is None
        # Other cards' copies are as good afterwards, though their sources have moved.
        others = [b for b in list(self._buffers.values()) if b.device != move.device]
        forwarded = [(b, b.current()) for b in others] if self._thread is None else []
        other = self._thread if may_be_in_use else None
        with nullcontext() if other is None else barrier.barred(move.tensors, other):
            if self._thread is not None:
                for stream in self._caller_streams(move.device.index):
                    cuda.mark(stream).synchronize()
            move.finish(unchanged=is_unchanged, keep=self._thread is None)
        for buffers, pairs in forwarded:
            for source, data in pairs:
                buffers.put(source, data)
        self._end_move()

    def _undo(self) -> None:
        if self.move is not None:
            self.move.undo()
        self._end_move()

    def _end_move(self) -> None:
        self.move, self._is_wanted_home, self._handoff = None, False, None

    def _unhook(self) -> None:
        while self._hooked:
            self._hooked.pop().pop(_HOOK_KEY, None)


class _BeforeStateDict:
    """Brings the objects home when the program asks for their `state_dict` between tasks.

    Its tensors are then on the host, and are the model's own, as in the plain program. Copies
    would silently drop what is written to them.
    """

    def __init__(self, resident: Resident) -> None:
        self._resident = weakref.ref(resident)

    def __call__(self, *_: Any) -> None:
        if (resident := self._resident()) is not None:
            resident.come_home()

    def __reduce__(self) -> Any:
        """In a copy or a pickle of the model, it does nothing, and does not need trimtab."""
        return functools.partial, (slice,)


class _Twins:
    """A replica, with what shows whether it or its originals have changed."""

    def __init__(self, originals: Tracked, buffers: Buffers) -> None:
        shared = {id(part): part for part in originals.whole.back_references.shared}
        self.replica = Replica(originals.roots, buffers, shared)
        self.tracked = Tracked(self.replica.twins)
        self.source, self.own = originals.mark(), self.tracked.mark()
        self._windows = [view for tensor in originals.whole.tensors for view in windows(tensor)]
        self._sample = b"".join(self._windows)

    def is_like(self, originals: Tracked) -> bool:
        # In this order, since the windows are valid only while no tensor's memory has changed.
        return self.source == originals.mark() and self._sample == b"".join(self._windows)


class Opened:
    """One run's use of the objects."""

    is_new = False

    def __init__(
        self, resident: Resident, device: int, order: Order, twins: _Twins | None, move: Move | None
    ) -> None:
        self._resident, self._device, self._order = resident, device, order
        self._twins, self.move, self._is_open = twins, move, move is not None
        self.tracked = resident.tracked if twins is None else twins.tracked

    def twin(self, original: Any) -> Any:
        return original if self._twins is None else self._twins.replica.twin(original)

    def after_body(self, *, wrote: bool) -> bool:
        resident, twins = self._resident, self._twins
        if twins is not None:
            self.tracked.refresh()
            if wrote or resident._home.numpy or twins.own == self.tracked.mark():
                return False
            # The plain program would keep the attributes that the body has set.
            with resident.tracked.lock:
                resident._replicas.pop(self._device, None)
                if self._device:
                    cuda.finish(self._device - 1)
                twins.replica.write_back(resident._home, arrays=False)
            return True
        resident._is_written |= wrote
        if self._order == "inline":
            return not wrote and self.tracked.refresh()
        with self.tracked.lock:
            has_changed = self.tracked.refresh()
            if self._device:
                for stream in resident._caller_streams(self._device - 1):
                    resident._share(stream)
        return has_changed and not wrote

    def after_failure(self) -> None:
        self._resident._is_written = True

    def close(self, *, home: bool) -> None:
        if self._is_open:
            resident = self._resident
            with self.tracked.lock:
                self._is_open = False
                resident._readers -= 1
                if not resident._readers and (home or resident._is_wanted_home):
                    resident._bring_home()

    def undo(self) -> None:
        resident, twins = self._resident, self._twins
        with resident.tracked.lock:
            if twins is not None:
                resident._replicas.pop(self._device, None)
                if self._device and twins.own[1] != twins.tracked.mark()[1]:
                    resident.buffers_on(self._device).clear()
            else:
                resident._readers -= self._is_open
                self._is_open = False
                resident._undo()
