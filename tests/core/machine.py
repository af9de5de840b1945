"""A make-believe machine, which drives the core as the runtime's engine does.

Each of its threads is a generator that yields what it waits for: seconds, or a call. Their delays
vary by orders of magnitude, so answers come late and in any order.
"""

import math
import random
from collections import Counter
from heapq import heappop, heappush
from itertools import count

from lanes import Card, Lanes
from oracle import Call
from programs import KiB, Program

from trimtab.core.commands import Copy, Detour, Drop, Lease, Redirect, Refuse, Stage, Unstage
from trimtab.core.costs import Curve, Link
from trimtab.core.memory import Gpu
from trimtab.core.model import HOST, ON_HOST, Run, Use
from trimtab.core.scheduler import Scheduler
from trimtab.core.validate import validate

#: What can go wrong, and how often at most. A seed has each either often, seldom or never.
FAULTS = {
    "upload": 0.2,  # Out of memory, for a replica,
    "stage": 0.2,  # for plain arguments,
    "scratch": 0.3,  # in the body,
    "deliver": 0.2,  # for its results,
    "write-back": 0.3,  # or on the way home.
    "host": 0.3,
    "operator": 0.3,  # One is too big for the card, even paged.
    "grid": 0.2,  # A kernel cannot take so many rows.
    "copy": 0.03,
    "body": 0.05,
    "undeclared write": 0.03,
    "no snapshot": 0.8,
    "describe": 0.1,
    "uncut": 0.3,
    "growth": 0.2,
    "break": 0.03,
    "cancel": 0.1,
    "neighbour": 0.2,
    "lease": 0.4,
    "chore": 0.2,
    "late": 0.2,
}
#: After this many events there are no more faults, so a core that goes on is in a livelock.
_CALM_AFTER, _MOST_EVENTS = 1500, 20_000


class Machine:
    def __init__(self, seed, log=None):
        self.random = rng = random.Random(seed)
        self.log, self.seen = log, Counter()
        self.now, self.events = 0.0, 0
        self._rates = {name: rng.choice([0, 0, most / 4, most]) for name, most in FAULTS.items()}
        if rng.random() < 0.15:
            self._rates = {**dict.fromkeys(FAULTS, 0), "late": self._rates["late"]}
        self._batching = rng.choice([0, 0.1, 0.5])
        self._is_history_wild = rng.random() < 0.1
        self.core = Scheduler(rng.choice([1, 2, 2, 4]), "cpu", self._describe)
        self.cards = {device: self._card(device) for device in range(1, rng.randint(1, 4))}
        self._inbox, self._threads, self._numbers = [], [], count()
        self._unfinished, self._refused = {}, []
        self._lanes = Lanes(self)
        self.program = Program(self)

    def play(self):
        self.spawn(self.program.main())
        while self._threads or self._inbox or self._unfinished:
            if self._inbox and (not self._threads or self.random.random() >= self._batching):
                self._step()
            elif self._threads:
                due, _, thread = heappop(self._threads)
                self.now = max(self.now, due)
                self._resume(thread)
                self._disturb()
            else:
                self._wait_for_memory()

    # For the program.

    def spawn(self, thread, delay=0.0):
        heappush(self._threads, (self.now + delay, next(self._numbers), thread))

    def post(self, event, *args, **options):
        self._inbox.append((event, args, options))

    def send_call(self, call):
        self.post("submit", call)

    def is_idle(self):
        return not (self._unfinished or self._inbox or self.core.replicas.in_flight)

    def has_room_for(self, run):
        card = self.cards[run.device]
        return not card.broken and card.gpu.stored + run.plan.upload_bytes <= card.promised

    def delay(self, usual):
        return usual * (0.5 + self.random.random()) * (1000 if self.fails("late") else 1)

    def fails(self, fault):
        rate = self._rates[fault]
        if rate and self.random.random() < rate and self.events < _CALM_AFTER:
            self.seen[f"fault: {fault}"] += 1
            return True
        return False

    def kinds(self):
        return [(HOST, "cpu x1"), *((d, card.gpu.kind) for d, card in self.cards.items())]

    def remember(self, curve, value):
        """Put earlier measurements on a curve. A damaged history may have any numbers."""
        for size in (30 * KiB, 120 * KiB, 500 * KiB):
            if self._is_history_wild:
                size, value = self.random.choices([0, 1, size, 1 << 60], k=2)
                value *= self.random.choice([1, 5e-324])
            for _ in range(2):
                curve.add(str(size), size, value)

    # For the lanes.

    def finish_on_cpu(self, run, seconds, nbytes):
        if nbytes or self._inbox:
            self.post("finished", run, seconds, nbytes)
        elif following := self._apply("hand_over", (run, seconds), {}):
            self.seen["handed over"] += 1
            self._settle(run.task)
            self._carry_out(following)
            self._validate()
        else:
            self.post("nothing")

    # The engine.

    def _card(self, device):
        rng, links = self.random, (Curve(), Curve())
        ceiling = rng.choice([300, 500, 1000, 4000]) * KiB
        for curve in links if rng.random() < 0.5 else ():
            self.remember(curve, rng.choice([1e-5, 1e-3]))
        gpu = Gpu(device, f"gpu{device % 2}", *map(Link, links), leased=0)
        gpu.peers = rng.choice([0, 0b1110, 0b1110, 0b0110]) & ~(1 << device)
        return Card(gpu, ceiling, ceiling)

    def _resume(self, thread):
        for awaited in thread:
            if not isinstance(awaited, Call):
                return self.spawn(thread, awaited)
            if not awaited.is_over:
                return awaited.callbacks.append(thread)

    def _step(self):
        inbox, self._inbox = self._inbox, []
        for event in inbox[:-1]:
            self._apply(*event)
            self._validate()
        self._apply(*inbox[-1])
        for command in self.core.decide(self.now):
            if self.log:
                self.log(f"{'':16}{_show(command)}")
            self._carry_out(command)
        self._validate()
        self.seen["held back"] += bool(self.core.throttle.held)
        self.seen["parked"] += any(quota.parked for quota in self.program.quotas)

    def _apply(self, event, args, options):
        self.events += 1
        self.seen[event] += 1
        assert self.events < _MOST_EVENTS, "livelock"
        if self.log:
            self.log(f"{self.now:11.5f} {event} {' '.join(map(_show, args))}")
        return (getattr(self, f"_on_{event}", None) or getattr(self.core, event))(*args, **options)

    def _validate(self):
        validate(self.core, self._unfinished, self._refused)

    def _carry_out(self, command):
        match command:
            case Call():
                self._settle(command)
            case Run():
                self.seen[f"why: {command.why}"] += 1
                self.seen["paged piece"] += command.plan.paged and not command.whole
                if command.device and command not in self.cards[command.device].uploads:
                    self._lanes.check_run(command)
                self.spawn((self._lanes.on_gpu if command.device else self._lanes.on_cpu)(command))
            case Copy(array, source, target):
                array.enter(id(command), source, writes=False)
                array.enter(id(command), target, writes=True)
                for weights in array.weights_of.written if array.weights_of else ():
                    weights.read(array.weights_of, HOST)
                if gpu := self.core.gpus.get(target):
                    self.seen["forwarded"] += bool(source)
                    self.seen["prefetch"] += array not in gpu.pins
                    self.seen["in program order"] += gpu.keeps_order
                if target and not command.paged:
                    self._lanes.check_room(target, array.size_on(target))
                self.spawn(self._lanes.copy(command))
            case Drop(array, device, evicted):
                self.seen["eviction"] += evicted
                array.drop(device)
            case Stage(run):
                self._lanes.check_run(run)
                self.spawn(self._lanes.stage(run))
            case Unstage(run):
                self.cards[run.device].uploads.pop(run, None)
            case Redirect(call, array, partial):
                self.seen["partial sum"] += 1
                call.redirect(array, partial)
            case Lease(device, nbytes):
                self.post("lease", device, nbytes)
            case Refuse(call):
                self._check_refusal(call)
                self._refused.append(call)
                self.post("refuse", call)
            case Detour(_, how):
                self.seen[f"detour: {how}"] += 1

    def _check_refusal(self, call):
        work = call.work
        assert not work.devices & ON_HOST, f"{call} is refused, but could use the CPU"
        if work.wait is not None or call.ran_out or self.seen["nested"]:
            return
        most = work.plain_bytes + work.declared_bytes + sum(array.size for array in call.arrays)
        # A row was weighed when the call was described, and what is cut may have shrunk since.
        most = max(most, work.row_bytes + sum(u.datum.size for u in call.uses if not u.cut))
        for device, card in self.cards.items():
            is_able = work.devices >> device & 1 and not card.broken and most <= card.ceiling
            assert not is_able, f"{call} is refused, but could wait for card {device}"

    def _settle(self, call):
        del self._unfinished[call]
        call.end()
        for thread in call.callbacks:
            self.spawn(thread)

    def _describe(self, call):
        work, uses = call.description or (call.work, call.uses)
        if isinstance(work, Exception):
            call.excuses.append(work)
            raise work
        self._find_gpus(work)
        for producer in call.inputs:
            # A call that was submitted after the future was done takes the host's copy.
            if (array := producer.result) is not None and producer in call.unfinished_inputs:
                self.seen["result on a card"] += 1
                call.arrays.append(array)
                array.line[call] = False
                uses += (Use(array, False, work.devices != ON_HOST),)
        return work, uses

    def _find_gpus(self, work):
        if work.devices > ON_HOST and not self.core.gpus:
            self._on_refresh()

    def _wait_for_memory(self):
        """No answer is to come. Only a timer or a neighbour can move things on."""
        deadline = min(self.core.placement.waiting.values(), default=None)
        assert deadline is not None, f"deadlock: {list(self._unfinished)}"
        crowded = [card for card in self.cards.values() if card.capacity < card.ceiling]
        if any(card.has_changed for card in self.cards.values()):
            pass  # The next poll finds that out.
        elif deadline < math.inf and (not crowded or self.random.random() < 0.5):
            self.now = max(self.now, deadline)
        else:
            assert crowded, f"{list(self.core.placement.waiting)} wait for memory that is free"
            card = self.random.choice(crowded)
            card.capacity = card.ceiling
        self.post("refresh")

    # Events that the runtime handles before the core hears of them.

    def _on_nothing(self):
        """Only causes a step."""

    def _on_submit(self, call):
        self._unfinished[call] = None
        call.unfinished_inputs = [each for each in call.inputs if not each.is_over]
        self._find_gpus(call.work)
        self.program.join_sums(call, self._on_submit)
        self.core.submit(call)

    def _on_adopt(self, run):
        self._unfinished[run.task] = None
        self.core.adopt(run)
        self._carry_out(run)

    def _on_refresh(self):
        for device, card in self.cards.items():
            if device not in self.core.gpus:
                self.core.add_gpu(card.gpu)
            if card.broken is None:
                self.core.resize(device, card.capacity, card.ceiling)
            elif card.gpu.lost is None:
                self.core.lose(device, card.broken)

    def _on_lease(self, device, nbytes):
        card = self.cards[device]
        if self.fails("lease"):
            card.capacity = self.random.randint(0, min(nbytes, card.capacity))
        self.core.resize(device, card.capacity, card.ceiling)
        granted = min(nbytes + self.random.choice([0, 64 * KiB]), card.capacity)
        card.promised = max(card.promised, granted)
        self.core.leased(device, granted)

    def _on_give_back(self, gpu):
        if not gpu.asking:
            gpu.leased = min(gpu.leased, gpu.to_lease())
        if not gpu.runs:
            self.cards[gpu.device].promised = gpu.leased

    def _on_refuse(self, call):
        self._refused.remove(call)
        self._on_cancel(call, MemoryError(call))

    def _on_cancel(self, call, error):
        call.excuses.append(error)
        self.core.abort(call, error)

    def _disturb(self):
        rng, calls = self.random, self._unfinished
        if not calls or rng.random() > 0.3:
            return
        if self.fails("cancel") and (call := rng.choice(list(calls))).can_be_cancelled:
            self.post("cancel", call, KeyboardInterrupt(call))
        if self.fails("chore"):
            self.post(*rng.choice([("lent_cores_idle",), ("overdraw", rng.choice(list(calls)))]))
        if not self.core.gpus:
            return
        device, card = rng.choice(list(self.cards.items()))
        if self.fails("neighbour"):
            card.ceiling -= rng.choice([0, 0, 0, card.ceiling // 4])  # The program's own tensors.
            card.capacity = rng.choice([0, card.ceiling, rng.randint(0, card.ceiling)])
            card.gpu.shared, card.gpu.lent = rng.choice([(0, 0), (1, 0), (1, 1)])
            if rng.random() < 0.7:  # Otherwise a run finds out by failing.
                self.post("refresh")
        if self.fails("chore"):
            self.post(*rng.choice([("vacate", device), ("give_back", card.gpu)]))
        if self.fails("break") and card.broken is None:
            card.broken = OSError(f"card {device}")
            for array in self.program.arrays:
                self._lanes.note_loss(array, device)


def _show(thing):
    match thing:
        case Call() if thing.state != "done":
            return f"{thing} {thing.work.devices:b} {list(thing.producers)} {thing.arrays}"
        case Call():
            return f"{thing} is over: {thing.cause!r}"
        case Run():
            return f"{thing.task}[{thing.start}:{thing.start + thing.rows}]@{thing.device}"
        case Stage(run) | Unstage(run):
            return f"{type(thing).__name__}({_show(run)})"
        case Gpu():
            return str(thing.device)
    return repr(thing)
