"""The ledger's rules, on books that are made up."""

import random

import pytest
from msgspec.structs import replace

from trimtab.devices.nvml import Card
from trimtab.ledger import forecast, queue, shares, words
from trimtab.ledger.accounts import Process, Reading
from trimtab.ledger.books import SILENT_S, Books, Host
from trimtab.ledger.entries import Entry, Grant, Range, Report, Request
from trimtab.ledger.queue import Shortage

CARDS = [
    Card(i, uuid, "card", 100, frozenset(range(4 * i, 4 * i + 4))) for i, uuid in enumerate("ab")
]
NOW = 1000.0


def entry(number, kind="job", **fields):
    fields = {"since": number, "asked": number, "beat": NOW, "pid_space": 1, "pid": number} | fields
    job = f"j{number}" if kind == "job" else ""
    return Entry(format=1, kind=kind, name=f"n{number}", job=job, file=f"f{number}", **fields)


def holds(number, nbytes, **fields):
    return entry(number, grant=Grant(cards={"a": nbytes}), **fields)


def wants(number, nbytes, cards="a", gpus=1, **fields):
    request = Request(gpus=gpus, cards=tuple(cards), gpu_memory=nbytes)
    return entry(number, request=request, short=frozenset(["gpu"]), **fields)


def books(asker, *others, using=(), unlisted=0, free_memory=100):
    free = 100 - sum(process.nbytes for process in using) - unlisted
    readings = [Reading(CARDS[0], free, using), Reading(CARDS[1], 100)]
    return Books(asker, others, readings, Host(100, free_memory), NOW, {})


def is_granted(*entries, **machine):
    return isinstance(queue.decide(books(*entries, **machine)), Grant)


def available(*others, **machine):
    return books(entry(99), *others, **machine).accounts["a"].available


class TestAccounts:
    def test_a_reservation_counts_before_it_is_used_and_once_after(self):
        assert available(holds(1, 40)) == 60
        assert available(holds(1, 40), using=[Process(7, 30, (7, 1))]) == 60

    def test_use_beyond_a_reservation_counts(self):
        assert available(holds(1, 40), using=[Process(7, 55, (7, 1))]) == 45

    def test_outsiders_count_beside_reservations(self):
        assert available(holds(1, 40), using=[Process(7, 30, (7,))], unlisted=5) == 25

    def test_a_holder_in_a_container_counts_once(self):
        hidden = holds(1, 40, pid_space=2, outside={"a": 10})
        assert available(hidden, using=[Process(7, 10, (7,)), Process(8, 30, (8,))]) == 50

    def test_a_driver_that_gives_no_sizes_counts_a_holder_once(self):
        assert available(holds(1, 40), using=[Process(7, 0, (7, 1))], unlisted=30) == 60

    def test_blocks_of_one_process_add_up_on_what_it_had(self):
        blocks = [holds(n, 20, kind="reserve", pid=7, base={"a": 10}) for n in (1, 2)]
        assert available(*blocks, using=[Process(7, 35, (7,))]) == 50

    def test_a_claim_of_more_than_the_card_is_ignored(self):
        assert available(holds(1, 101)) == 100

    def test_members_of_a_job_share_its_reservation_alone(self):
        job, member = holds(1, 40), holds(2, 30, kind="reserve", parent="j1")
        assert available(job, member) == 60
        assert is_granted(wants(3, 10, kind="reserve", parent="j1"), job, member, holds(4, 60))
        assert not is_granted(wants(3, 11, kind="reserve", parent="j1"), job, member)

    def test_another_user_cannot_hide_in_a_job(self):
        assert available(holds(1, 40), holds(2, 30, parent="j1", uid=5)) == 30

    def test_jobs_that_claim_to_be_inside_each_other_end_the_search(self):
        assert is_granted(wants(3, 100), entry(1, parent="j2"), entry(2, parent="j1"))


class TestOrder:
    def test_exactly_what_is_free_is_granted(self):
        assert is_granted(wants(2, 60), holds(1, 40))
        assert not is_granted(wants(2, 61), holds(1, 40))

    def test_the_first_to_ask_is_served_first(self):
        first, second = wants(1, 60), wants(2, 60)
        assert is_granted(first, second)
        assert queue.decide(books(second, first)) == Shortage(("gpu",), behind=first)

    def test_overtakers_together_leave_a_waiter_enough(self):
        line = holds(1, 50), wants(2, 70)
        assert is_granted(wants(3, 30), *line)
        assert not is_granted(wants(3, 31), *line)
        assert not is_granted(wants(4, 11), holds(3, 20), *line)

    def test_a_waiter_keeps_only_the_cards_that_it_needs(self):
        full = entry(1, grant=Grant(cards={"a": 50, "b": 40}))
        assert queue.decide(books(wants(3, 50, "ab"), full, wants(2, 90, "ab"))).cards == {"a": 50}

    def test_resources_are_counted_apart(self):
        both = Request(cpus=2, cores=(0, 1), gpus=1, cards=("a",), gpu_memory=70)
        line = holds(1, 50), entry(2, request=both, short=frozenset(["gpu"]))
        assert is_granted(entry(3, request=Request(cpus=2, cores=(0, 1))), *line)

    def test_one_who_waits_for_outsiders_holds_nobody_up(self):
        assert is_granted(wants(3, 50), wants(2, 90), using=[Process(7, 30, (7,))])

    def test_a_stopped_waiter_holds_nobody_up(self):
        assert is_granted(wants(2, 60), wants(1, 60, beat=NOW - SILENT_S - 1))

    def test_a_holder_does_not_wait_for_one_who_waits_for_it(self):
        block = holds(1, 30, kind="reserve", pid=7)
        assert is_granted(wants(3, 30, kind="reserve", pid=7), block, wants(2, 90))

    def test_a_job_around_a_request_lets_it_pass_only_those_that_it_holds_up(self):
        sweep = entry(3, grant=Grant(cores=(0,), slot="sweep"))
        inner = wants(4, 20, parent="j3")
        assert not is_granted(inner, holds(1, 20), wants(2, 90), sweep)
        request = Request(cpus=1, cores=(0,), gpus=1, cards=("a",), gpu_memory=90)
        both = entry(2, request=request, short=frozenset(["gpu", "cores"]))
        assert is_granted(inner, holds(1, 20), both, sweep)

    def test_leases_go_on_until_a_waiter_waits_for_them_alone(self):
        lease = wants(4, 40, kind="runtime")
        assert is_granted(lease, holds(1, 50), wants(2, 90))
        assert not is_granted(lease, holds(1, 50, kind="runtime"), wants(2, 90))

    def test_a_card_to_itself_is_all_that_is_left_of_a_nearly_empty_one(self):
        assert queue.decide(books(wants(2, None), holds(1, 25))).cards == {"a": 75}
        assert not is_granted(wants(2, None), holds(1, 26))

    def test_cores_are_taken_near_the_card(self):
        request = Request(cpus=3, cores=tuple(range(8)), gpus=1, cards=("b",), gpu_memory=1)
        taken = entry(1, grant=Grant(cores=(4, 5)))
        assert queue.decide(books(entry(2, request=request), taken)).cores == (0, 6, 7)

    def test_host_memory_counts_what_is_promised_and_what_outsiders_use(self):
        half_used = entry(1, grant=Grant(memory=40), report=Report(memory=10))
        assert is_granted(entry(2, request=Request(memory=20)), half_used, free_memory=50)
        assert not is_granted(entry(2, request=Request(memory=21)), half_used, free_memory=50)

    def test_the_reason_names_what_and_whom(self):
        made = books(wants(2, 70), holds(1, 40))
        assert words.reason(made, queue.decide(made)) == (
            "70 bytes of GPU memory: on GPU 0, job j1 (n1) holds 40 bytes"
        )


class TestPriority:
    def test_nobody_elses_job_is_overtaken(self):
        low, other, high = wants(1, 60), wants(2, 60, uid=5), wants(3, 60, priority=1)
        assert queue.decide(books(high, low, other)).behind is other
        low = replace(low, asked=queue.stepping_back(books(low, other, high)))
        assert is_granted(other, low, high)
        assert is_granted(high, low) and not is_granted(low, high)

    @pytest.mark.parametrize("seed", range(50))
    def test_the_order_does_not_depend_on_who_looks_when(self, seed):
        rng = random.Random(seed)
        line = {n: wants(n, 60, priority=rng.randrange(3)) for n in range(1, 8)}
        expected, served = sorted(line, key=lambda n: -line[n].priority), []
        for _ in range(1000):
            if line:
                asker = line.pop(number := rng.choice(list(line)))
                asker = replace(asker, asked=queue.stepping_back(books(asker, *line.values())))
                if is_granted(asker, *line.values()):
                    served.append(number)
                else:
                    line[number] = asker
        assert served == expected

    def test_a_job_steps_back_only_for_its_own_users_rivals(self):
        for urgent in (wants(2, 60, priority=1, uid=5), wants(2, 60, "b", priority=1)):
            assert queue.stepping_back(books(wants(1, 60), urgent)) == 1


class TestShares:
    def paged(self, number, nbytes, need=None, **fields):
        return holds(number, nbytes, gpu_range=Range(25, need or nbytes, nbytes), **fields)

    def divided(self, *entries):
        """Everybody comes to the same answer."""
        first, *rest = (
            shares.divide(books(e, *(x for x in entries if x is not e))) for e in entries
        )
        assert all(each == first for each in rest)
        return first

    def test_one_that_cannot_page_gets_its_need_down_to_a_quarter(self):
        assert self.divided(self.paged(1, 100), wants(2, 75)) == {"f1": 25}
        assert self.divided(self.paged(1, 100), wants(2, None)) == {"f1": 25}
        assert self.divided(self.paged(1, 100), wants(2, 76)) == {"f1": 100}

    def test_paged_jobs_get_equal_parts_unless_one_needs_less(self):
        waiter = wants(2, 70, gpu_range=Range(25, 70, 70))
        assert self.divided(self.paged(1, 70), waiter) == {"f1": 50, "f2": 50}
        assert self.divided(self.paged(1, 100, need=26), waiter) == {"f1": 30, "f2": 70}

    def test_only_one_card_is_cleared(self):
        second = entry(2, grant=Grant(cards={"b": 100}), gpu_range=Range(25, 100, 100))
        got = self.divided(self.paged(1, 100), second, wants(3, 40, "ab"))
        assert sorted(got.values()) == [60, 100]

    def test_nothing_is_cleared_for_one_who_may_not_overtake(self):
        assert self.divided(self.paged(1, 100), wants(2, 90), wants(3, 20)) == {"f1": 100}

    def test_jobs_run_in_turn_where_that_ends_sooner(self):
        def is_shared(left, lasts, busy=1.0):
            holder = self.paged(1, 70, report=Report(ends=(NOW + left,) * 3, gpu_busy=busy))
            waiter = wants(2, 70, gpu_range=Range(25, 70, 70), report=Report(lasts=lasts))
            return "f2" in self.divided(holder, waiter)

        assert is_shared(3600, 60) and is_shared(3600, None)
        assert not is_shared(60, 3600) and not is_shared(120, 60)
        assert is_shared(120, 60, busy=0.1)


def test_expected_starts_follow_the_ends_of_those_ahead():
    running = holds(1, 60, report=Report(ends=(NOW + 30,) * 3))
    line = wants(2, 60, report=Report(lasts=50)), wants(3, 60), wants(4, 60)
    starts = forecast.expected_starts(books(entry(99), running, *line))
    assert starts == {"f2": NOW + 30, "f3": NOW + 80}


def random_request(rng):
    gpus = rng.choice([0, 1, 1, 2])
    return Request(
        cpus=rng.choice([0, 0, 1, 2, 8]),
        cores=tuple(range(8)),
        memory=rng.choice([0, 0, 20, 90]),
        gpus=gpus,
        cards=("a", "b") if gpus else (),
        gpu_memory=rng.choice([10, 10, 30, 60, 100, None]),
        **rng.choice([{}, {}, {"slot": "s", "max_concurrent": 2}]),
    )


@pytest.mark.parametrize("seed", range(30))
def test_nothing_is_overbooked_and_nobody_starves(seed):
    """Overtakers never end while the first waiter waits, and yet it starts."""
    rng, live = random.Random(seed), {}

    def settle():
        for number in rng.sample(list(live), len(live)) * 2:
            me, others = live[number], [e for n, e in live.items() if n != number]
            if me.request is None:
                continue
            if isinstance(got := queue.decide(books(me, *others)), Grant):
                live[number] = replace(me, grant=got, request=None)
            else:
                live[number] = replace(me, short=me.short.union(got.lacking))
        grants = [e.grant for e in live.values()]
        cores = [core for grant in grants for core in grant.cores]
        assert len(cores) == len(set(cores))
        assert sum(grant.memory for grant in grants) <= 100
        assert all(sum(grant.cards.get(uuid, 0) for grant in grants) <= 100 for uuid in "ab")
        assert sum(grant.slot == "s" for grant in grants) <= 2

    for number in range(1, 50):
        # It has been short of everything, so it may be overtaken in nothing that it needs.
        short = frozenset(["gpu", "cores", "memory", "slot"])
        live[number] = entry(number, request=random_request(rng), short=short)
        settle()
        while len(live) > 6:
            first = min((n for n, e in live.items() if e.request), default=number + 1)
            earlier = [n for n in live if n < first]
            for _ in range(5):
                settle()
            assert earlier or live[first].request is None, "the first in line is starved"
            if earlier:
                del live[rng.choice(earlier)]
