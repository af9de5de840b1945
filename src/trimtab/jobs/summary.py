"""What the launcher says when a job has ended."""

import signal
import sys

from msgspec.structs import replace

from trimtab.devices import nvml
from trimtab.devices.errors import hidden_cause, paging_limit
from trimtab.history import Usage
from trimtab.jobs import outcomes, planning
from trimtab.jobs.attempt import Attempt
from trimtab.units import brief, format_duration, format_size

#: Spinning is pointed out once it has lasted this long, and this share of the GPU's phases.
_SPIN_S, _SPIN_SHARE = 1.0, 0.6
_PHASES = {"gpu": "GPU", "cpu": "CPU alone", "idle": "idle"}
_PAGED_NEXT = "it is paged next time"


def figures(attempt: Attempt, usage: Usage, state: str, queued: float) -> list[str]:
    grant, verdict = attempt.grant, outcomes.verdict(state, attempt.ending.status)
    if attempt.is_over_time:
        verdict = f"ran past its --time of {format_duration(attempt.record.limits.time or 0)}"
    times = f"queued {format_duration(queued)}, ran {format_duration(usage.seconds)}"
    cores = f"{usage.cpu_seconds / max(usage.seconds, 1e-3):.1f}"
    uses = [
        f"{cores} cores ({len(grant.cores) or 'none'} reserved)",
        _against(usage.memory, grant.memory, "host memory"),
    ]
    if grant.cards:
        indices = ", ".join(str(nvml.cards()[uuid].index) for uuid in grant.cards)
        uses.append(_against(usage.gpu_memory, min(grant.cards.values()), f"GPU {indices}"))
    phases = attempt.monitor.phases
    if total := sum(phases.values()):
        shown = [key for key in _PHASES if key != "gpu" or grant.cards]
        times += f" ({', '.join(f'{_PHASES[key]} {phases[key] / total:.0%}' for key in shown)})"
    return [f"{verdict}: {times}", f"used {', '.join(uses)}"]


def _against(used: int, reserved: int, what: str) -> str:
    return (
        f"{format_size(used)} of {what} ({format_size(reserved) if reserved else 'none'} reserved)"
    )


def remarks(attempt: Attempt, usage: Usage) -> list[str]:
    remarks, monitor, ending = [], attempt.monitor, attempt.ending
    has_torch = any(words.torch for words in attempt.last_words)
    failed_on_card = ending.status > 0 and usage.gpu_memory and not usage.leases
    if (paging := attempt.paging) is not None:
        # What it needed before it ran out would not be enough.
        is_known = usage.ran_out_at is None
        remarks.append((paging if is_known else replace(paging, needed_bytes=0)).in_words())
    elif attempt.is_paged and failed_on_card and not (has_torch or attempt.unpaged):
        remarks.append("nothing was paged: only PyTorch can be, in Python without -I, -E or -S")
    causes = [cause for error in attempt.errors if (cause := hidden_cause(error))]
    bounds = [bound for error in attempt.errors if (bound := paging_limit(error))]
    if bounds and ending.status:
        remarks.append(f"it ran out of GPU memory, and no more could be paged: {brief(bounds[0])}")
    elif causes and ending.status:
        paged = f"; {_PAGED_NEXT}" * _is_paged_next(attempt, usage)
        remarks.append(f"the card was not full: {causes[0]}{paged}")
    elif usage.ran_out_at is not None:
        what = f"its {format_size(usage.ran_out_at)} of " if usage.ran_out_at else ""
        remarks.append(f"it ran out of {what}GPU memory{_advice(attempt, usage)}")
    elif attempt.record.is_cancelled or attempt.is_over_time:
        pass
    elif ending.status == -getattr(signal, "SIGKILL", 9):
        remarks.append("if nobody killed it, the kernel may have, for a lack of host memory")
    elif ending.status and not attempt.signalled and _may_lack_cards(attempt, usage):
        had, withheld = len(attempt.grant.cards), attempt.plan.cards_withheld
        remarks.append(f"it had {had} of the {had + withheld} cards; for more, give --gpus N")
    if monitor.spun > max(_SPIN_S, _SPIN_SHARE * monitor.phases["gpu"]) and not has_torch:
        busy = f"a core was busy through {format_duration(monitor.spun)} of its GPU phases"
        remarks.append(f"{busy}; if it only waits then, {_spinning_advice(attempt)}")
    remarks += _of_interception(attempt, usage)
    if ending.leftovers:
        count = ending.leftovers
        remarks.append(f"ended {count} process{'es' * (count > 1)} that it left running")
    return remarks


def _spinning_advice(attempt: Attempt) -> str:
    if attempt.account is not None:
        return "it polls or has chosen to spin, which --intercept leaves alone"
    flag = "run it with --intercept, or " * (sys.platform == "linux")
    return f"{flag}set cudaDeviceScheduleBlockingSync in the program"


def _of_interception(attempt: Attempt, usage: Usage) -> list[str]:
    remarks, account = [], attempt.account
    if attempt.lacked_memory and not attempt.ending.status:
        remarks.append("it went on without GPU memory that it had asked for; check its results")
    if account is None:
        return remarks
    # A sample may have seen what was refused, in the moment before it was given back.
    peak = account.peak if account.failed_at else usage.gpu_memory
    if 0 < account.total < peak:
        remarks.append(
            f"it went beyond its {format_size(account.total)} of GPU memory, in a way that"
            " --intercept cannot refuse"
        )
    return remarks


def _may_lack_cards(attempt: Attempt, usage: Usage) -> bool:
    """A program can fail of that in any words, and before it uses a card."""
    is_cpu_job = attempt.plan.gated and not (usage.gpu_memory or attempt.knows_of_gpus)
    return bool(attempt.plan.cards_withheld) and not is_cpu_job


def _advice(attempt: Attempt, usage: Usage) -> str:
    """For a job that ran out of GPU memory."""
    limits = attempt.record.limits
    is_learned = limits.gpu_memory is None
    can_grow = (usage.ran_out_at or 0) < attempt.plan.most_gpu_memory
    if _is_paged_next(attempt, usage):
        can_raise = can_grow and limits.gpu_memory
        return f"; {_PAGED_NEXT}" + ", unless you raise --gpu-memory" * bool(can_raise)
    if can_grow:
        return "; it gets more next time" if is_learned else "; raise --gpu-memory"
    return "; --page would let it use host memory" * attempt.could_page


def _is_paged_next(attempt: Attempt, usage: Usage) -> bool:
    limits = attempt.record.limits
    return not attempt.is_paged and planning.is_paged_next(
        attempt.plan, usage, limits, attempt.room
    )
