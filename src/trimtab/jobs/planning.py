"""What to ask the ledger for: what the user said, else what earlier runs took, else a guess.

Ranks wait for each other once they run, so a rank may ask only for what all on its node can have.
"""

from collections.abc import Mapping, Sequence
from statistics import median

import psutil
from msgspec import Struct, field
from msgspec.structs import replace

from trimtab import ranks
from trimtab.devices import nvml, slurm, system, visible
from trimtab.errors import UsageError
from trimtab.history import Usage
from trimtab.jobs.limits import Limits
from trimtab.ledger import queue
from trimtab.ledger.accounts import Account
from trimtab.ledger.books import Books
from trimtab.ledger.claim import RETURN_S, Claim
from trimtab.ledger.entries import Grant, Range, Request
from trimtab.ranks import neighbours
from trimtab.units import MOST_BYTES, format_size

#: A learned reservation is this many times the highest peak of so many runs.
MARGIN = 1.2
_RUNS = 5
#: A peak of host memory below this is not worth a reservation.
_LEAST_MEMORY = 64 << 20
#: Rather than wait for programs outside the ledger, a paged job makes do with this much of a card.
_LEAST_PAGED = 0.25


class Plan(Struct):
    request: Request
    #: It starts with no GPU memory, and waits for a card to itself if it turns out to use one.
    gated: bool = False
    #: The visible cards are hidden from it.
    hides_cards: bool = False
    #: It has no card, though it wanted one.
    fell_back: bool = False
    #: The most that it could ever have on each of its cards.
    most_gpu_memory: int = 0
    #: Its size was not given, so it may outgrow that.
    is_guess: bool = False
    #: How many visible cards it goes without, though it has not said how many it needs.
    cards_withheld: int = 0
    #: What stands in for a card to itself, for a rank that must leave room for others.
    part_of_card: int | None = None
    #: The longest wait before the CPU or giving up; None for no limit.
    patience: float | None = None
    #: For the user, before it starts; and for when it has to wait for a card.
    notes: list[str] = field(default_factory=list)
    hint: str = ""
    #: It is paged if it gets less than this on each card; and why, unless the user asked.
    paged_below: int = 0
    paging_cause: str = ""

    @property
    def least_paged(self) -> int:
        return int(_LEAST_PAGED * self.most_gpu_memory)

    @property
    def gpu_range(self) -> Range | None:
        """What it could start with beside other paged jobs, if it can be paged itself."""
        if not (self.paged_below and self.request.gpus) or self.request.gpu_memory == 0:
            return None
        wanted = self.request.gpu_memory or self.most_gpu_memory
        return Range(min(wanted, self.least_paged), wanted, wanted)

    def pages(self, grant: Grant) -> bool:
        return not self.hides_cards and self.pages_with(min(grant.cards.values(), default=0))

    def pages_with(self, nbytes: int | None) -> bool:
        """With no reservation, or with a card to itself, it can have the most."""
        return (nbytes or self.most_gpu_memory) < self.paged_below

    def on_cpu(self) -> "Plan":
        request = replace(self.request, gpus=0, cards=(), gpu_memory=0, gpu_least=None)
        return Plan(request, hides_cards=True, fell_back=True)


def plan(
    limits: Limits, slot: str, runs: Sequence[Usage], claim: Claim, environment: Mapping[str, str]
) -> Plan:
    """Raises UsageError for what could never be granted. `runs` has the latest first."""
    if limits.intercept:
        from trimtab.jobs.intercept import library  # Only now, to keep launches quick.

        library.path()
    seen = visible.parse(environment.get(visible.VARIABLE), nvml.cards().values())
    books = claim.look(card.uuid for card in seen.cards)
    made = Plan(Request(slot=slot, max_concurrent=limits.max_concurrent or 0), patience=limits.wait)
    made.paged_below = MOST_BYTES if limits.page else 0
    rank = ranks.current()
    together = 1 if rank is None else rank.local_count
    if 0 < (limits.max_concurrent or 0) < together:
        raise _not_for_all(f"--max-concurrent {limits.max_concurrent}", together)
    _plan_cores(made, limits, rank)
    _plan_memory(made, limits, runs, books, together)
    made.hides_cards = limits.gpus == 0 or seen.is_forbidden
    if limits.gpus == 0:
        return made
    if seen.slices:
        made.notes.append(f"{seen.problem}; the job uses it as it is")
        return made
    if seen.cards or limits.gpus or limits.gpu_memory:
        try:
            _plan_cards(made, limits, runs, books, seen, rank)
        except UsageError as error:
            if limits.fallback is None:
                raise
            made.hides_cards = made.fell_back = True
            made.notes.append(f"running on the CPU: {error}")
            return made
        if limits.fallback and (had := _too_little(made, limits, runs)):
            made = made.on_cpu()
            made.patience = limits.wait
            made.notes.append(f"running on the CPU: {_ran_out(had)} before")
            return made
    if seen.problem and nvml.has_driver():
        made.notes.append(seen.problem)
    if limits.fallback and limits.wait is None and made.request.gpus:
        on_gpu, on_cpu = durations(runs, on_gpu=True), durations(runs, on_gpu=False)
        # Waiting as long as the CPU would lose is never more than twice as bad as the best choice.
        made.patience = max(RETURN_S, median(on_cpu) - median(on_gpu) if on_cpu and on_gpu else 0)
    return made


def for_sweep(limits: Limits, runs: Sequence[Usage], count: int) -> Limits:
    """One job for each core. A job with cores to itself starts no more threads than that."""
    if limits.max_concurrent:
        return limits
    cores = system.cpu_budget()
    uses_gpu = limits.gpus or limits.gpu_memory or any(run.gpu_memory for run in runs[:_RUNS])
    cpus = limits.cpus or (None if uses_gpu else max(1, cores // count))
    return replace(limits, cpus=cpus, max_concurrent=max(1, cores // (cpus or 1)))


def after_running_out(made: Plan, run: Usage, limits: Limits, tries_left: int) -> Plan | None:
    """The next try of a job that has died of GPU memory, if there is one."""
    had, most = run.ran_out_at, made.most_gpu_memory
    if had is None or tries_left <= 0:
        return None
    again = Plan(made.request, most_gpu_memory=most, is_guess=made.is_guess, patience=made.patience)
    was_paged = made.pages_with(had)
    if had >= most and limits.fallback:
        return made.on_cpu()
    if had >= most and (was_paged or not may_start_paging(limits, run)):
        return None
    is_last_on_gpu = tries_left <= (2 if limits.fallback else 1)
    more = most if is_last_on_gpu or not had else min(2 * had, most)
    least = min(more, int(MARGIN * had) + 1)
    if was_paged:
        again.paged_below = MOST_BYTES
    elif had and may_start_paging(limits, run):
        # Outsiders may leave it no more than it had, and may stay for ever.
        again.paged_below, again.paging_cause = _clearly_more(had, most), _ran_out(had)
        least = had if had < most else made.least_paged
    again.request = replace(made.request, gpu_memory=more, gpu_least=least)
    return again


def at_the_gate(made: Plan, runs: Sequence[Usage]) -> int | None:
    """For a job that has begun to use its card. Others of its kind may have ended meanwhile."""
    return _learned(_lessons(runs), made.most_gpu_memory)[0] or made.part_of_card


def may_start_paging(limits: Limits, run: Usage) -> bool:
    """Whether a job can be paged unasked, having run out. `--fallback cpu` has its own answer."""
    return run.pageable and limits.page is None and limits.fallback is None


def is_paged_next(made: Plan, run: Usage, limits: Limits, room: int) -> bool:
    """Whether a job that has run out will be paged, if outsiders leave it `room` bytes again."""
    later = Plan(made.request, most_gpu_memory=made.most_gpu_memory)
    _learn_paging(later, limits, [run])
    nbytes = limits.gpu_memory
    if nbytes is None:
        nbytes = min(2 * (run.ran_out_at or 0), made.most_gpu_memory, room)
    return later.pages_with(nbytes)


def durations(runs: Sequence[Usage], *, on_gpu: bool) -> list[float]:
    """How long whole runs took. Those that had a card and left it alone count either way."""
    whole = [run for run in runs if run.succeeded and run.from_start]
    alike = [run for run in whole if (run.gpus if on_gpu else not run.gpu_memory)]
    return [run.seconds for run in alike[:_RUNS]]


def _too_little(made: Plan, limits: Limits, runs: Sequence[Usage]) -> int:
    """What it ran out of lately, if it can have no more now. After some runs it tries again."""
    latest = next(iter(_lessons(runs[:_RUNS])), None)
    had = 0 if latest is None else latest.ran_out_at or 0
    is_fixed = limits.gpu_memory and not limits.retries
    can_have = limits.gpu_memory if is_fixed else made.most_gpu_memory
    # One that is paged now may not have been then.
    return had if had >= (can_have or 0) and not limits.page else 0


def _lessons(runs: Sequence[Usage]) -> list[Usage]:
    return [run for run in runs if run.gpus and (run.succeeded or run.ran_out_at is not None)]


def _plan_cores(made: Plan, limits: Limits, rank: ranks.Rank | None) -> None:
    if limits.cpus is None:
        return
    if limits.cpus > (count := psutil.cpu_count() or 1):
        raise UsageError(f"--cpus {limits.cpus} is more than the {count} cores of this machine")
    cpus = min(limits.cpus, system.cpu_budget())
    why = "all that affinity and quota allow"
    if (allocation := slurm.allocation()) and allocation.cpus == cpus:
        why = f"all that Slurm job {slurm.job()} has here"
    if rank is not None:
        if (together := len(neighbours.on_same_cores(rank))) > len(system.cores()):
            raise _not_for_all(f"--cpus {limits.cpus}", together)
        if allocation and 0 < allocation.cpus < rank.local_count:
            raise _not_for_all(f"--cpus {limits.cpus}", rank.local_count)
        cpus, why = min(cpus, ranks.cpus(rank)), "this rank's share"
    if cpus < limits.cpus:
        made.notes.append(f"--cpus is lowered to {cpus}, which is {why}")
    made.request = replace(made.request, cpus=cpus, cores=tuple(system.cores()))


def _plan_memory(
    made: Plan, limits: Limits, runs: Sequence[Usage], books: Books, together: int
) -> None:
    memory = limits.memory
    learned = int(MARGIN * max((run.memory for run in runs[:_RUNS]), default=0))
    if not memory and (memory == 0 or learned < _LEAST_MEMORY):
        return
    job = books.memory_job
    most = system.memory_limit() if job is None else job.grant.memory
    if memory is None:
        # A guess must not keep a job waiting for programs outside the ledger.
        returning = sum(entry.report.memory for entry in books.memory_holders)
        room = min(most, int((system.memory_headroom() + returning) / MARGIN))
        memory = min(learned, room // together)
    elif memory > most:
        where = "this machine or container" if job is None else "the job around this one"
        if job is None and slurm.allocation() and slurm.memory() == most:
            where = f"Slurm job {slurm.job()}"
        raise UsageError(
            f"--memory {format_size(memory)} is more than the {format_size(most)} of {where}"
        )
    elif memory * together > most:
        raise _not_for_all(f"--memory {format_size(memory)}", together)
    made.request = replace(made.request, memory=memory)


def _plan_cards(
    made: Plan,
    limits: Limits,
    runs: Sequence[Usage],
    books: Books,
    seen: visible.Visible,
    rank: ranks.Rank | None,
) -> None:
    lessons = _lessons(runs)
    gpus = limits.gpus or 1
    if limits.gpus is None and limits.gpu_memory is None and lessons:
        gpus = max(1, min(lessons[0].gpus, len(seen.cards)))
    if gpus > len(seen.cards):
        raise UsageError(f"the job needs {gpus} GPU{'s' * (gpus > 1)}, but {_how_few(seen)}")
    cards, together = tuple(card.uuid for card in seen.cards), 1
    if rank is not None and (share := ranks.cards(rank, gpus)):
        cards, together = tuple(cards[i] for i in share), ranks.most_on_a_card(rank, gpus)
    accounts = [books.accounts[uuid] for uuid in cards]
    biggest = sorted((account.total for account in accounts), reverse=True)[gpus - 1]
    made.most_gpu_memory = sorted(map(_usable, accounts), reverse=True)[gpus - 1] // together
    made.is_guess = limits.gpu_memory is None
    if limits.gpus is None and rank is None:
        made.cards_withheld = len(cards) - gpus
    if together > 1:
        rooms = (max(queue.to_itself(a), a.without_outsiders) for a in accounts)
        made.part_of_card = min(made.most_gpu_memory, min(rooms) // together)

    _learn_paging(made, limits, lessons)
    nbytes, least = limits.gpu_memory, None
    if nbytes is None:
        nbytes, least = _learned(lessons, made.most_gpu_memory)
        if limits.fallback and nbytes and (had := lessons[0].ran_out_at):
            least = min(nbytes, _clearly_more(had, made.most_gpu_memory))  # Or else the CPU.
        expects_gpu = bool(limits.gpus or limits.fallback) and not (lessons and lessons[0].leases)
        is_described = bool(limits.cpus or limits.memory or limits.max_concurrent)
        if nbytes == 0 or (nbytes is None and is_described):
            nbytes, made.gated = (None, False) if expects_gpu else (0, True)
        if nbytes is None:
            nbytes = made.part_of_card
            made.hint = "its need is not known yet; --gpu-memory SIZE or --gpus 0 would tell"
        if not made.gated and (made.pages_with(nbytes) or _paged_need(limits, lessons)):
            # An unknown need takes a card to itself as usual, if outsiders leave one.
            free_cards = sum(not queue.is_taken(account) for account in accounts)
            if nbytes or free_cards < gpus:
                nbytes = nbytes or made.most_gpu_memory
                least = min(least or nbytes, made.least_paged)
    elif nbytes > made.most_gpu_memory and made.pages_with(made.most_gpu_memory):
        nbytes, least = made.most_gpu_memory, made.least_paged
        made.notes.append(f"--gpu-memory is lowered to {format_size(nbytes)}; the rest is paged")
    elif nbytes > biggest:
        where = "the job around this one" if any(books.card_jobs.values()) else "the biggest card"
        where = f"each of {gpus} cards" if gpus > 1 else where
        raise UsageError(
            f"--gpu-memory {format_size(nbytes)} is more than the {format_size(biggest)} of {where}"
        )
    elif nbytes * together > biggest:
        raise _not_for_all(f"--gpu-memory {format_size(nbytes)}", together)
    made.request = replace(made.request, gpus=gpus, cards=cards, gpu_memory=nbytes, gpu_least=least)


def _usable(account: Account) -> int:
    """A little that the driver puts down to nobody is its own. More is a neighbour's."""
    unnamed = max(0, account.outside - sum(process.nbytes for process in account.strangers))
    return account.total - (unnamed if unnamed <= nvml.context_bytes(account.total) else 0)


def _not_for_all(option: str, together: int) -> UsageError:
    return UsageError(
        f"{together} ranks cannot all run at once with {option}; ask for less, or start the"
        " launcher itself with `trimtab run`"
    )


def _learn_paging(made: Plan, limits: Limits, lessons: Sequence[Usage]) -> None:
    """A job is paged unasked if it gets less than earlier runs show that it needs."""
    if needed := _paged_need(limits, lessons):
        made.paged_below = int(MARGIN * needed)
        made.paging_cause = f"it has needed {format_size(needed)} of GPU memory"
    if not lessons or (had := lessons[0].ran_out_at) is None:
        return
    most, is_learned = made.most_gpu_memory, limits.gpu_memory is None
    if limits.gpu_memory == 0:
        had = had or most
    will_grow = not is_learned and limits.retries and had < most
    if had and not will_grow and may_start_paging(limits, lessons[0]):
        made.paged_below = max(made.paged_below, _clearly_more(had, most if is_learned else had))
        made.paging_cause = _ran_out(had)


def _paged_need(limits: Limits, lessons: Sequence[Usage]) -> int:
    """The most that recent runs, which were paged, needed; if the job may be paged for that."""
    if limits.page is not None or limits.fallback:
        return 0
    return max((run.needed_gpu_memory for run in lessons[:_RUNS]), default=0)


def _clearly_more(had: int, most: int) -> int:
    """The least that is worth trying without paging, after running out with `had`."""
    return max(had + 1, min(most, int(MARGIN * had) + 1))


def _ran_out(had: int) -> str:
    return f"it ran out of {format_size(had)} of GPU memory"


def _learned(lessons: Sequence[Usage], most: int) -> tuple[int | None, int | None]:
    """What to ask for, and the least that will do."""
    if not lessons or lessons[0].ran_out_at == 0:
        return None, None
    if (had := lessons[0].ran_out_at) is not None:
        return min(most, 2 * had), min(most, had)
    recent = [run for run in lessons[:_RUNS] if run.succeeded]
    is_covered = all(run.leases or not run.gpu_memory for run in recent)
    peak = 0 if is_covered else max(max(run.gpu_memory, run.needed_gpu_memory) for run in recent)
    return min(most, int(MARGIN * peak)), min(most, peak)


def _how_few(seen: visible.Visible) -> str:
    if not nvml.has_driver():
        return "no NVIDIA driver was found"
    if seen.problem:
        return seen.problem
    if len(seen.cards) < len(nvml.cards()):
        return f"{visible.VARIABLE} leaves {len(seen.cards) or 'none'}"
    return f"this machine has {len(seen.cards) or 'none'}"
