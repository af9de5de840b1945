"""Random programs, made of the kinds of task that the runtime gives the core."""

from dataclasses import dataclass, replace

from oracle import Array, Call

from trimtab.core.costs import Family
from trimtab.core.model import BARRIER, FENCE, HOST, ON_HOST, Quota, Run, Sum, Use, Work

KiB = 1 << 10
#: A few results of this size make the throttle full.
BIG_RESULT = 9 << 20
_DEEPEST = 2


@dataclass
class Body:
    """What a function really costs and does, which the core can only find out by running it."""

    family: Family | None = None
    #: By device.
    seconds: tuple = (0.001,) * 4
    fixed_bytes: int = 0
    bytes_per_row: int = 0
    result_bytes: int = 0
    #: The share of its runs that submit tasks.
    nesting: float = 0.0
    #: It uses something that does not move, and so can run only on this device.
    home: int | None = None


class Program:
    def __init__(self, machine):
        self.machine, rng = machine, machine.random
        self.random = rng
        self.calls, self.arrays = [], []
        self._gpus = sum(1 << device for device in machine.cards)
        self._top = []
        most = rng.choice([60, 150, 400])
        self._same_size = rng.choice([None, rng.randint(1, most) * KiB])
        self._handles = [self._array(most) for _ in range(rng.randint(1, 8))]
        self._adding = rng.choice([0, 0, 0.5, 1])
        self._nesting = rng.choice([0, 0, 0.1, 0.4])
        self._bodies = [self._body() for _ in range(rng.randint(1, 3))]
        self.quotas = [Quota(rng.choice([0, 1, 2, 5])) for _ in range(rng.randint(1, 2))]
        # Most seeds leave out most kinds, since some paths open only when others are absent.
        self._kinds = [self._small, self._dask, self._tile, self._general, self._split]
        self._kinds += [self._tile, self._bulky]
        self._kinds = rng.sample(self._kinds, rng.choice([1, 1, 1, 2, 2, 3, 7]))

    def main(self):
        rng = self.random
        pause = rng.choice([0, 0.05, 0.5])
        for _ in range(rng.choices([3, 6, 10, 16, 40, 100], [10, 20, 20, 20, 10, 1])[0]):
            call = rng.choice(self._kinds)(None, self._top, self._handles)
            self._top.append(call)
            call.awaited = rng.random() < pause / 3
            self.machine.send_call(call)
            if call.awaited:
                yield call
                if (run := self._repeat(call)) is not None:
                    self.machine.post("adopt", run)
                    yield run.task
            elif rng.random() < pause:
                yield self._interlude()
            if rng.random() < 0.05:  # Another thread gets a handle, or the last one is dropped.
                self._fence([rng.choice(self._handles)])
        yield from self.calls
        for array in self._handles:
            self._fence([array])

    def nested(self, run):
        """The part of a body that uses tasks of its own."""
        rng, call, children = self.random, run.task, []
        made = [self._array(200, run) for _ in range(rng.randint(0, 2))]
        if call.may_follow and rng.random() < 0.2 and (earlier := self._earlier(call)):
            yield self._follow(rng.choice(earlier), run)
        for _ in range(rng.randint(1, 3)):
            # It may read a handle of the program's, unless that has been updated since.
            captured = [a for a in self._handles if a.last_write < call.root.number]
            handles = made + captured[: rng.choice([0, 0, 2]) * call.may_follow]
            children.append(rng.choice(self._kinds)(run, children, handles))
            self.machine.send_call(children[-1])
            if rng.random() < 0.3:
                yield rng.choice([children[-1], 0.001])
        if rng.random() < 0.8:
            yield from children
        for array in made:
            yield self._fence([array], run)

    def join_sums(self, call, submit):
        """As the engine does, just before the core has `call`."""
        for array in [] if call.awaited else call.adds_to:
            total = array.sum
            if total is None or not total.is_open or total.merge.parent is not call.parent:
                total = self._start_sum(call, array)
                submit(total.head)
                submit(total.merge)
            call.sums += (total,)
            call.contributes[array] = total.head, total.merge
            total.merge.contributions.append(call)

    def _start_sum(self, call, array):
        uses, line, last_write = (Use(array, True),), list(array.line.items()), array.last_write
        head = self._call(BARRIER, None, (), uses, call.parent)
        merge = self._call(Work(ON_HOST, cpus=1), Body(), (), uses, call.parent)
        head.root, merge.root, merge.contributions = call.root, call.root, []
        # Later calls may have been made meanwhile.
        place = [each for each, _ in line].index(call)
        array.line = dict([*line[:place], (head, True), (merge, True), *line[place:]])
        array.last_write = last_write

        def make():
            if self.machine.fails("host"):
                return None
            partial = Array(f"partial{len(self.arrays)}", array.size, scope=array.scope)
            self.arrays.append(partial)
            partial.line[merge] = True
            merge.partials.append(partial)
            merge.arrays.append(partial)
            return partial

        total = Sum(array, head, merge, make if self.random.random() < 0.8 else None, free=[array])
        merge.sums = (total,)
        return total

    def wants_to_nest(self, call):
        return call.depth < _DEEPEST and self.random.random() < call.body.nesting / (1 + call.depth)

    def _repeat(self, call):
        """The run of a like call that the program starts by itself, if a ticket would allow one."""
        last, uses = call.last_run, call.last_uses
        if last is None or call.cause or call.progress or call.work.quota:
            return None
        if not self.machine.is_idle():
            return None
        here = 1 << last.device
        for use in uses:
            is_there = use.datum.valid == here if use.writes else use.datum.valid & here
            if use.private or use.datum.cause or use.datum.forwarded or not is_there:
                return None
        if last.plan.from_host or last.plan.paged:
            return None
        if last.device and not self.machine.has_room_for(last):
            return None
        again = self._call(replace(call.work), call.body, (), uses, None)
        self._top.append(again)
        run, again.awaited = Run(again, last.device, 0, again.rows), True
        only = tuple(use.datum for use in last.plan.resident if use.datum.valid == here)
        run.threads, run.plan = last.threads, replace(last.plan, only_copies=only, measure=False)
        return run

    def _interlude(self):
        rng = self.random
        match rng.randrange(5):
            case 0:
                return self._fence(rng.sample(self._handles, min(len(self._handles), 2)))
            case 2:  # As `get(keep=True)` does.
                call = self._call(BARRIER, None, (), (Use(rng.choice(self._handles), False),), None)
                self.machine.send_call(call)
                return call
            case 1:
                self._top.append(self._follow(None, None))
                return 0.0
        return self.machine.delay(0.01)

    # The kinds of task. Each takes the submitting run, and the futures and handles that it has.

    def _small(self, parent, futures, handles):
        """For the CPU alone, as most tasks that are handed over are."""
        rng = self.random
        body = rng.choice(self._bodies)
        uses = self._uses(handles, rng.choice([0, 0, 1, 2]), parent, moves=0)
        work = Work(ON_HOST, body.family if uses else None, cpus=rng.choice([0, 0, 0, 0, 2]))
        body = replace(body, result_bytes=rng.choice([0, 0, 0, body.result_bytes]))
        return self._call(work, body, self._some(futures), uses, parent)

    def _bulky(self, parent, futures, handles):
        """Producers of big results, whose consumers come much later, so that the throttle fills."""
        rng, body = self.random, self.random.choice(self._bodies)
        is_source = len(futures) < 7 or rng.random() < 0.3
        inputs = () if is_source else tuple(rng.sample(futures, rng.randint(1, 4)))
        work = Work(rng.choice([ON_HOST, ON_HOST | self._gpus]), body.family)
        uses = self._uses(handles, rng.random() < 0.2, parent, moves=1)
        return self._call(work, replace(body, result_bytes=BIG_RESULT), inputs, uses, parent)

    def _dask(self, parent, futures, handles):
        """A graph within a graph has a quota of its own."""
        if parent is None:
            quota = self.random.choice(self.quotas)
        else:
            quota = (futures and futures[-1].work.quota) or Quota(self.random.choice([0, 1]))
        body = Body(nesting=self._nesting)
        return self._call(Work(ON_HOST, quota=quota), body, self._some(futures), (), parent)

    def _tile(self, parent, futures, handles):
        """A whole task on handles, as in a factorisation."""
        rng = self.random
        body, uses = (
            rng.choice(self._bodies),
            self._uses(handles, rng.randint(1, 3), parent, moves=1),
        )
        size = sum(use.datum.size for use in uses)
        devices = (rng.random() < 0.8) | self._gpus or ON_HOST
        work = Work(devices, body.family, str(size), size, pages=rng.random() < 0.5)
        work.updates = any(use.writes for use in uses)
        return self._call(work, body, (), uses, parent)

    def _general(self, parent, futures, handles, rows=1):
        rng, body = self.random, self.random.choice(self._bodies)
        cards = list(self.machine.cards)
        devices = rng.choice([ON_HOST, self._gpus, 1 << rng.choice([HOST, *cards])]) or ON_HOST
        devices = devices if rng.random() < 0.5 else ON_HOST | self._gpus
        uses = self._uses(handles, rng.randint(0, 2), parent, moves=0.8 * (devices != ON_HOST))
        plain = rng.choice([0, 40, 40, 400, 2000]) * KiB
        size = plain + sum(use.datum.size for use in uses)
        work = Work(devices, body.family, str(size), size, plain, rows=rows)
        work.cpus, work.wait = rng.choice([0, 0, 2]), rng.choice([None, None, 0.0, 0.5])
        work.declared_bytes = rng.choice([0, 0, 0, 100 * KiB])
        work.pages, work.largest_bytes = rng.random() < 0.5, rng.choice([0, 20, 200]) * KiB
        work.updates = any(use.writes for use in uses)
        work.shares_card = rows == 1 and not work.updates and rng.random() < 0.7
        work.numbers = rng.choice([{}, {}, {0: rng.randint(1, 9)}])
        if cards and rng.random() < 0.1:
            work.plain_native = {rng.choice(cards): plain}
        if rng.random() < 0.05:
            allowed = [device for device in (HOST, *cards) if devices >> device & 1]
            body = replace(body, home=rng.choice(allowed))
        shared, accumulates = (), rows > 1 and rng.random() < 0.4
        if rows > 1:
            uses = tuple(use._replace(cut=use.writes or rng.random() < 0.3) for use in uses)
            cut = sum(use.datum.size for use in uses if use.cut and use.moves)
            work.row_bytes = -(-(plain + cut) // rows)
            if devices != ON_HOST and rng.random() < 0.5:
                shared = (Use(self._array(200), False, True, False, True),)
            if devices != ON_HOST and accumulates:
                shared += (Use(self._array(200), False, private=True, for_pieces=True),)
        if uses and not uses[0].writes and uses[0].datum.scope is parent and rng.random() < 0.3:
            uses = (uses[0]._replace(writes=True, reads_in_place=True), *uses[1:])
            work.serial = True
        inputs = self._some(futures)
        call = self._call(work, body, inputs, uses + shared, parent)
        call.accumulates = accumulates
        if shared and shared[-1].for_pieces:
            shared[-1].datum.weights_of = call
        if inputs:
            # It is described only once its inputs are known.
            call.description = (
                ValueError(call) if self.machine.fails("describe") else work,
                call.uses,
            )
            call.work, call.opaque = Work(ON_HOST), True
            call.uses = tuple(use._replace(moves=False, cut=False) for use in uses)
        return call

    def _split(self, parent, futures, handles):
        return self._general(parent, futures, handles, self.random.choice([2, 3, 5, 9]))

    def _fence(self, arrays, parent=None):
        call = self._call(FENCE, None, (), tuple(Use(array, True) for array in arrays), parent)
        self.machine.send_call(call)
        return call

    def _follow(self, other, parent):
        """A fence for the future of an earlier call, or else for one of another executor."""
        machine, call = self.machine, self._call(FENCE, None, (), (), parent)
        call.blockers = 1
        machine.send_call(call)

        def wait():
            yield machine.delay(0.01) if other is None else other
            cause = ValueError(call) if machine.fails("body") else None
            call.excuses.append(cause)
            machine.post("unblock", call, cause, self.random.choice([0, BIG_RESULT]))

        machine.spawn(wait())
        return call

    def _call(self, work, body, inputs, uses, parent):
        call = Call(len(self.calls), work, inputs, uses, parent)
        outer = parent and parent.task
        call.body, call.depth, call.root = body, outer.depth + 1 if outer else 0, call
        # Under a quota, waiting for another task of the group could not be helped.
        call.may_follow = work.quota is None and (outer is None or outer.may_follow)
        if outer:
            call.root = outer.root
        if work.devices and work.rows == 1 and self.random.random() < self._adding:
            call.adds_to = [] if body.family is None else list(call.written)
            # Waiting for another contribution, which may be waiting for this one's term.
            call.may_follow &= not call.adds_to
        self.calls.append(call)
        return call

    def _earlier(self, call):
        return self._top[: self._top.index(call.root)]

    def _some(self, futures):
        count = min(len(futures), self.random.choice([0, 0, 1, 1, 2]))
        return tuple(self.random.sample(futures[-6:], count))

    def _uses(self, handles, count, parent, moves):
        rng = self.random
        return tuple(
            Use(array, array.scope is parent and rng.random() < 0.4, rng.random() < moves)
            for array in rng.sample(handles, min(count, len(handles)))
        )

    def _array(self, most, scope=None):
        rng, cards = self.random, list(self.machine.cards)
        size = self._same_size or rng.choice([0, *[rng.randint(1, most) * KiB] * 15])
        native = {rng.choice(cards): size // 2} if cards and rng.random() < 0.05 else {}
        self.arrays.append(Array(f"array{len(self.arrays)}", size, native, scope))
        self.arrays[-1].can_forward = not native and rng.random() < 0.7
        return self.arrays[-1]

    def _body(self):
        rng = self.random
        scale = rng.choice([1e-5, 1e-3, 0.02, 2.0])
        body = Body(
            Family(),
            tuple(scale * rng.choice([1, 1, 3, 30]) for _ in range(4)),
            fixed_bytes=rng.choice([0, 20, 20, 300]) * KiB,
            bytes_per_row=rng.choice([0, 0, 10, 150]) * KiB,
            result_bytes=rng.choice([0, 1, 30 * KiB, BIG_RESULT]),
            nesting=self._nesting,
        )
        for device, kind in self.machine.kinds() if rng.random() < 0.6 else ():
            self.machine.remember(body.family.curve(kind), body.seconds[device])
            if device:
                self.machine.remember(body.family.peaks(kind), body.fixed_bytes)
        return body
