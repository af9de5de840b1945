"""The make-believe machine's cores and cards, which carry out runs and copies, or fail to."""

from dataclasses import dataclass, field

from oracle import GARBAGE, Array

from trimtab.core.graph import inherited_failure
from trimtab.core.memory import Gpu
from trimtab.core.model import HOST, Run


class OutOfMemory(Exception):
    """With the bytes that were wanted."""


class TooBig(OutOfMemory):
    """For one operator."""


@dataclass
class Card:
    gpu: Gpu
    #: The memory that the runtime can really have, and could if its neighbours left.
    capacity: int
    ceiling: int
    broken: BaseException | None = None
    #: The plain arguments that each run has uploaded.
    uploads: dict = field(default_factory=dict)
    #: The most that the core has been promised since the card last had no run.
    promised: int = 0

    @property
    def has_changed(self):
        known = (self.gpu.capacity, self.gpu.ceiling)
        return not self.gpu.lost and (self.broken or (self.capacity, self.ceiling) != known)


class Lanes:
    """`copy`, `stage`, `on_cpu` and `on_gpu` are threads for the machine to run."""

    def __init__(self, machine):
        self.machine, self.cards = machine, machine.cards

    def _held(self, device):
        replicas = sum([array.allocated.get(device, 0) for array in self.machine.program.arrays])
        return replicas + sum(self.cards[device].uploads.values())

    def check_room(self, device, nbytes):
        """Arguments' sizes are known, so they never go beyond the lease."""
        wanted, promised = self._held(device) + nbytes, self.cards[device].promised
        assert not nbytes or wanted <= promised, (
            f"card {device} is asked for {wanted} of {promised}"
        )

    def check_run(self, run):
        assert run.task.work.pages or not run.plan.guarded, f"{run.task} may not be paged"
        if not run.plan.paged:
            self.check_room(run.device, plain_bytes(run))

    def _allocate(self, device, nbytes, fault, *, paged=False):
        """Returns whether it took paging."""
        card = self.cards[device]
        if card.broken:
            raise card.broken
        is_short = bool(nbytes) and self._held(device) + nbytes > card.capacity
        if self.machine.fails(fault) or (is_short and not paged):
            raise OutOfMemory(nbytes)
        if is_short and fault == "scratch" and self.machine.fails("operator"):
            raise TooBig(nbytes)
        return is_short

    def note_loss(self, array, device):
        if array.has_moved or array.copies.get(device) == array.latest != array.copies[HOST]:
            array.excuses.append(self.cards[device].broken)

    def copy(self, copy):
        array, device = copy.datum, copy.target or copy.source
        seconds = self.machine.delay(1e-4 * device**2)
        yield seconds
        error = self.cards[device].broken or (
            OSError(array) if self.machine.fails("copy") else None
        )
        if copy.source and copy.target:
            error = error or self.cards[copy.source].broken
        try:
            if error is None and copy.target:
                self._allocate(device, array.size_on(device), "upload", paged=copy.paged)
                array.allocated[device] = array.size_on(device)
            elif error is None:
                self._allocate(device, 0, "write-back")
        except OutOfMemory as shortage:
            error = shortage
        if error is None:
            array.copies[copy.target] = array.copies[copy.source]
        elif copy.target == HOST:
            array.copies[HOST] = GARBAGE
            if not isinstance(error, OutOfMemory) or copy.failures >= 2:
                array.excuses.append(error)
        is_upload_failure = error and copy.target and error is not self.cards[device].broken
        yield self.machine.delay(1e-5)
        # Calls may come to wait for it until the core hears of it.
        for call in array.line if is_upload_failure else ():
            call.ran_out |= isinstance(error, OutOfMemory)
            call.excuses += [] if isinstance(error, OutOfMemory) else [error]
        array.leave(id(copy), copy.source)
        array.leave(id(copy), copy.target)
        if error is None:
            self.machine.post("copied", copy, seconds)
        else:
            self.machine.post("refresh")
            self.machine.post("copy_failed", copy, error, no_memory=isinstance(error, OutOfMemory))

    def _upload(self, run):
        self._allocate(run.device, plain_bytes(run), "stage", paged=run.plan.guarded)
        self.cards[run.device].uploads[run] = plain_bytes(run)

    def stage(self, run):
        yield self.machine.delay(1e-4)
        try:
            self._upload(run)
        except (OutOfMemory, OSError) as error:
            self._give_up(run, error)
        else:
            for use in run.plan.from_host:
                use.datum.read(run.task, HOST)
            self.machine.post("staged", run)

    def _refusal(self, run):
        """The event for a run that is not to go on here."""
        call = run.task
        if call.cause is not None or inherited_failure(call) is not None:
            return "failed", run, AssertionError(f"{call} has lost its cause")
        if run.rows and call.body.home not in (None, run.device):
            return "must_run_on", run, call.body.home
        if call.accumulates and run.rows and not run.whole and self.machine.fails("uncut"):
            return "must_run_whole", run
        if run.device and run.rows > 1 and self.machine.fails("grid"):
            return "too_many_rows", run
        return None

    def _places(self, run):
        """For each array that a run uses: whose copy it takes, and whether it writes that."""
        call, resident = run.task, [use.datum for use in run.plan.resident]
        writes = not call.accumulates or run.whole if run.rows else call.accumulates
        arrays = call.arrays if run.rows else call.written if writes else []
        return [(a, run.device * (a in resident), writes and a in call.written) for a in arrays]

    def _body(self, run, places):
        """Yields while it executes, and returns its error if it has one."""
        call = run.task
        for array, device, writes in places:
            # Pieces write different rows.
            array.enter(run, device, writes=(writes and run.whole) or array in call.in_place)
            array.read(call, device)
            if array in call.in_place:
                self.machine.seen["piece in place"] += not run.whole
                runs = [user for users in array.users.values() for user in users if user is not run]
                assert not any(isinstance(user, Run) for user in runs), f"{array} is in two places"
            if writes and run.whole and device == run.device:
                array.copies[device] = GARBAGE
        if run.rows and self.machine.program.wants_to_nest(call):
            self.machine.seen["nested"] += 1
            yield from self.machine.program.nested(run)
        if self.machine.fails("body"):
            call.excuses.append(ValueError(call))
            return call.excuses[-1]
        return None

    def _leave(self, run, places, *, updates):
        for array, device, writes in places:
            array.leave(run, device)
            if device and array.has_moved and self.cards[device].broken:
                self.note_loss(array, device)
            if writes and updates:
                array.update(device)
                if device and self.cards[device].broken:
                    self.note_loss(array, device)

    def on_cpu(self, run):
        call, places = run.task, self._places(run)
        yield self.machine.delay(1e-5)
        if event := self._refusal(run):
            return self.machine.post(*event)
        if run.rows > 1 and self.machine.fails("host"):
            return self.machine.post("too_big_for_host", run, run.rows // 2, 0, 0)
        error = yield from self._body(run, places)
        yield (seconds := self.machine.delay(call.body.seconds[HOST] * run.rows / call.rows))
        self._leave(run, places, updates=True)  # What a failed body wrote stays written.
        if places and self.machine.fails("undeclared write"):
            array, error = self.machine.random.choice(places)[0], TypeError(call)
            array.copies[HOST] = GARBAGE
            array.excuses.append(error)
            self.machine.post("damage", array, error)
        if error is not None:
            return self.machine.post("failed", run, error)
        call.take_effect(run)
        nbytes = call.body.result_bytes if call.results else 0
        self.machine.finish_on_cpu(run, seconds, nbytes)

    def on_gpu(self, run):
        call, body, card = run.task, run.task.body, self.cards[run.device]
        places, working = self._places(run), body.fixed_bytes + body.bytes_per_row * run.rows
        yield self.machine.delay(1e-5)
        if event := self._refusal(run):
            card.uploads.pop(run, None)
            return self.machine.post(*event)
        try:
            if run not in card.uploads:
                self._upload(run)
        except (OutOfMemory, OSError) as error:
            return self._give_up(run, error)
        snapshots = {array: array.copies.get(run.device) for array in run.plan.only_copies}
        error = yield from self._body(run, places)
        try:
            is_paged = self._allocate(run.device, working, "scratch", paged=run.plan.guarded)
            if error is None:
                if is_paged:
                    self.machine.post("paged", run, ran_out=True)
                self._grow(run, places)
                self.machine.post("launched", run, min(working, body.result_bytes), working)
                yield (
                    seconds := self.machine.delay(body.seconds[run.device] * run.rows / call.rows)
                )
                self._allocate(run.device, 0, "deliver")
        except (OutOfMemory, OSError) as failure:
            self._leave(run, places, updates=False)
            return self._give_up(run, self._roll_back(run, snapshots, failure))
        self._leave(run, [(a, d, w and (d or not error)) for a, d, w in places], updates=True)
        if error is not None:
            return self._give_up(run, error)
        call.take_effect(run)
        del card.uploads[run]
        yield self.machine.delay(1e-5)
        self.machine.post("uploaded", run, self.machine.random.choice([0.0, 1e-4]))
        self.machine.post("used_host", run, run.task.order % 3 / 2)
        if run.whole and body.result_bytes and call.consumers and not run.plan.paged:
            self._keep_result(run, min(working, body.result_bytes))
        self.machine.post("finished", run, seconds, body.result_bytes if call.results else 0)

    def _keep_result(self, run, nbytes):
        rng = self.machine.random
        if rng.random() < 0.3:
            return
        array = Array(f"result{run.task.number}", nbytes)
        self.machine.program.arrays.append(array)
        array.is_result = array.can_forward = True
        array.allocated[run.device], array.copies[run.device] = nbytes, array.latest
        self.cards[run.device].promised += nbytes  # It may be more than was planned for.
        if rng.random() < 0.6:  # The program has dropped its future.
            array.valid, array.copies[HOST] = 0, GARBAGE
        if self.cards[run.device].broken:
            self.note_loss(array, run.device)
        self.machine.post("kept", run, array)

    def _grow(self, run, places):
        """An update may add gradients or optimiser state, or let some go."""
        for array, device, writes in places:
            if device and writes and not array.native and self.machine.fails("growth"):
                array.allocated[device] = size = self.machine.random.randint(0, 2 * array.size)
                self.cards[device].promised += max(0, size - array.size)
                self.machine.post("resized", array, size, device)

    def _roll_back(self, run, snapshots, error):
        """Restore the only copies that a run has written to. Returns the error to report."""
        exposed = [array for array in snapshots if array in run.task.written]
        if exposed and isinstance(error, OutOfMemory) and self.machine.fails("no snapshot"):
            error = RuntimeError(f"{run.task} kept no snapshot")
            for array in run.task.written:
                array.excuses.append(error)
                self.machine.post("damage", array, error)
            return error
        for array in exposed:
            if isinstance(error, OutOfMemory):
                array.copies[run.device] = snapshots[array]
            if broken := self.cards[run.device].broken:
                array.excuses.append(broken)
        return error

    def _give_up(self, run, error):
        card = self.cards[run.device]
        card.uploads.pop(run, None)
        if error is card.broken:
            run.task.excuses.append(error)  # If it has broken two, it is not given a third.
            self.machine.post("refresh")
            self.machine.post("displaced", run, error)
        elif isinstance(error, OutOfMemory):
            run.task.ran_out = True
            self.machine.post("refresh")
            wanted = self.machine.random.choice([0, *error.args])
            self.machine.post("out_of_memory", run, error, wanted, oversize=type(error) is TooBig)
        else:
            self.machine.post("failed", run, error)


def plain_bytes(run):
    work = run.task.work
    if run.whole:
        return work.plain_bytes - work.plain_native.get(run.device, 0)
    return work.piece_bytes + run.rows * work.row_bytes
