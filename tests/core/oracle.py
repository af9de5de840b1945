"""What the program is owed, worked out without asking the core.

A value is a version number: how many updates it has had. So a stale copy, a lost update and a
doubled one each show as the wrong number.
"""

from trimtab.core.model import FENCE, HOST, Datum, Task

GARBAGE = "garbage"


class Array(Datum):
    """A datum, with what each device really holds of it."""

    def __init__(self, name, size, native=None, scope=None):
        super().__init__(size, native or {})
        self.name, self.scope = name, scope
        #: Its version, and the number of the last call that was submitted to update it.
        self.latest, self.last_write = 0, -1
        self.copies = {HOST: 0}
        #: The bytes of each replica that has been allocated.
        self.allocated = {}
        #: The copies and runs that are using each of its copies, with whether they write.
        self.users = {}
        #: Its unfinished calls in program order, with whether they write.
        self.line = {}
        #: The errors that its calls may fail with; and whether they must, as it misses an update.
        self.excuses = []
        self.is_spoiled = False
        #: Its replicas are made from the host's copies of what this call updates.
        self.weights_of = None
        #: Some call reads it in place, after which a card has the only copy.
        self.has_moved = False

    def __repr__(self):
        return self.name

    def enter(self, user, device, *, writes):
        users = self.users.setdefault(device, {})
        is_racing = bool(users) if writes else any(users.values())
        assert not is_racing, f"a race on {self} on device {device}"
        users[user] = writes

    def leave(self, user, device):
        del self.users[device][user]

    def drop(self, device):
        assert not self.users.get(device), f"{self} is freed on device {device} while in use"
        self.copies.pop(device, None)
        self.allocated.pop(device, None)

    def read(self, call, device):
        """A call may see the wrong value only if that was lost, and the call is to fail for it."""
        ends = call.contributes.get(self)
        assert not ends or (ends[0].is_over and not ends[1].is_over), f"{call} is outside its sum"
        for earlier, writes in () if ends else self.line.items():
            if earlier is call:
                break
            # A nested call has its root's place, which may be before a fence.
            may_pass = call.is_nested and self.scope is None and earlier.work is FENCE
            is_clear = may_pass or not (writes or self.line[call])
            assert is_clear, f"{call} has overtaken {earlier} on {self}"
        found = self.copies.get(device)
        if found != self.latest:
            assert self.excuses, f"{call} finds {found} in {self}, not {self.latest}"
            call.must_fail = True

    def update(self, device):
        self.latest += 1
        self.copies[device] = self.latest


class Call(Task):
    """A task, with what its body does and what has become of it."""

    def __init__(self, number, work, inputs=(), uses=(), parent=None):
        super().__init__(work, inputs, uses, parent)
        self.number, self.producers, self.rows = number, inputs, work.rows
        self.unfinished_inputs = []
        #: The arrays that it only adds to; and for each term, the head and merge of its sum.
        self.adds_to, self.contributes = [], {}
        #: For a merge: the calls that have contributed, and the partial sums.
        self.contributions, self.partials = None, []
        self.is_nested = parent is not None
        self.arrays = [use.datum for use in uses]
        self.in_place = [use.datum for use in uses if use.reads_in_place]
        writes = (use for use in uses if use.writes and not use.reads_in_place)
        self.written = [] if not work.devices else [use.datum for use in writes]
        #: The whole run that gave its result, and its uses then.
        self.last_run, self.last_uses = None, ()
        #: What `describe` gives for it, or raises.
        self.description = None
        self.body = None
        #: Its pieces only add up gradients, which the run that joins them applies.
        self.accumulates = False
        #: The ranges of rows that have taken effect, and how many runs gave its result.
        self.done, self.results = [], 0
        self.excuses, self.must_fail = [], False
        self.is_over = self.ran_out = False
        #: What to do once it is over.
        self.callbacks = []
        for use in uses:
            use.datum.line[self] = use.writes
        for array in self.in_place:
            array.has_moved = True
        for array in self.written + self.in_place:
            array.last_write = number

    def __repr__(self):
        return f"task{self.number}"

    @property
    def can_be_cancelled(self):
        return self.body is not None and self.contributions is None

    def redirect(self, array, partial):
        assert not self.done, f"{self} is redirected after it has run"
        partial.line[self] = array.line.pop(self)
        self.contributes[partial] = self.contributes.pop(array)
        for found in (self.arrays, self.written):
            found[found.index(array)] = partial

    def take_effect(self, run):
        if run.whole:
            assert self.accumulates or not self.done, f"{self} ran both in pieces and whole"
            self.done = [(0, self.rows)]
            self.last_run, self.last_uses = run, self.uses
        elif run.rows:
            start, stop = run.start, run.start + run.rows
            is_new = all(stop <= first or last <= start for first, last in self.done)
            assert is_new and not self.results, f"rows {start} to {stop} of {self} ran twice"
            self.done.append((start, stop))
            return
        assert sum(stop - start for start, stop in self.done) == self.rows, f"{self} lacks rows"
        self.results += 1
        assert self.results == 1, f"{self} took effect twice"

    def end(self):
        """Judge its outcome: it has failed if and only if it had reason to."""
        assert not self.is_over, f"{self} ended twice"
        self.is_over = True
        assert all(each.is_over for each in self.producers), f"{self} ended before its input"
        assert all(each.is_over for each in self.contributions or ()), f"{self} ended too soon"
        if self.work is FENCE:
            for array in self.arrays:
                array.read(self, HOST)
                assert list(array.copies) == [HOST], f"a replica of {array} outlives `get`"
        failures = [each.cause for each in self.producers if each.cause is not None]
        if self.cause is None:
            is_spoiled = any(array.is_spoiled for array in self.arrays)
            assert not (failures or is_spoiled or self.must_fail), f"{self} should have failed"
            has_no_body = not self.work.devices or (self.contributions and not self.partials)
            assert self.results or has_no_body, f"{self} never ran"
        else:
            reasons = [*self.excuses, *failures, *(e for a in self.arrays for e in a.excuses)]
            assert self.cause in reasons, f"{self} had no reason to fail with {self.cause!r}"
            for array in () if self.awaited else self.arrays:
                if array.line[self] and array not in self.in_place:
                    array.excuses.append(self.cause)
                    array.is_spoiled = True
        for array in self.arrays:
            del array.line[self]
