"""What is wrong on its face, with nothing to compare."""

from collections.abc import Iterator

from trimtab.doctor import metrics, settings
from trimtab.doctor.model import Checkup, Finding, Gpu, Host
from trimtab.units import format_duration, format_size

#: A sound link replays a packet now and then.
_REPLAYS = 20
_THROTTLED_PERIODS = 0.25
_LOW_MEMORY = 0.05
_UNBROKEN = 0.1
#: The little that a full page cache leaves free is always in crumbs, and harmless.
_MUCH_FREE_BYTES, _MUCH_FREE = 1 << 30, 0.1
_ENOUGH_LOCKED = 1 << 30

_HOT = "it is too hot"
_THROTTLES = {
    "hw_thermal": _HOT,
    "sw_thermal": _HOT,
    "hw_power_brake": "the power supply has told it to slow down",
    "hw_slowdown": "heat or a weak power supply has tripped its hardware slowdown",
}


def find(checkup: Checkup) -> list[Finding]:
    found = [fault for gpu in checkup.gpus for fault in _of_gpu(gpu, checkup.host)]
    return [*_of_examination(checkup), *found, *_of_host(checkup.host)]


def _of_examination(checkup: Checkup) -> Iterator[Finding]:
    if checkup.crash:
        yield Finding(
            code="crashed",
            subject=checkup.host.label,
            summary="it could not be examined in full",
            evidence=[checkup.crash],
            causes=["a broken installation of NumPy, PyTorch or the driver", "too little memory"],
            advice="Programs may crash at the same step. Try it in Python alone, with"
            " `-X faulthandler`, and install anew what fails.",
        )


def _of_gpu(gpu: Gpu, host: Host) -> Iterator[Finding]:
    if gpu.error:
        yield Finding(
            code="broken",
            subject=gpu.label,
            summary="it cannot be used",
            evidence=[gpu.error],
            causes=["a fault in the card or its driver", "a PyTorch that does not support either"],
            advice="Look for Xid lines in `dmesg`, and reset the card or reboot. Until then, leave"
            " it out of CUDA_VISIBLE_DEVICES.",
        )
    if gpu.stall and gpu.stall.step not in metrics.BY_NAME and not gpu.busy:
        yield Finding(
            code="unresponsive",
            subject=gpu.label,
            summary="it does not answer in time",
            evidence=[f"{gpu.stall.step} took at least {format_duration(gpu.stall.seconds)}"],
            causes=["a hung card", "persistence mode is off", "CUDA loads from a slow disk"],
            advice="Run this again. If it stays, try `nvidia-smi -pm 1`, and look in `dmesg`.",
        )
    if gpu.blocking_waits_spin:
        yield Finding(
            code="spin-wait",
            subject=gpu.label,
            summary="even waits that should sleep keep a core busy",
            evidence=["a wait on a blocking event spun, as only ordinary waits should"],
            causes=["a driver or hypervisor that polls the card in place of taking interrupts"],
            advice="Leave a core free for each process that uses the card.",
        )
    yield from _throttling(gpu)
    yield from _link(gpu)
    remote = []
    if gpu.far:
        remote.append("this process may run on none of the cores nearest to it")
    if gpu.node is not None and host.allowed_nodes and gpu.node not in host.allowed_nodes:
        remote.append(f"this process may take no memory from its NUMA node, {gpu.node}")
    if remote:
        yield Finding(
            code="numa-remote",
            subject=gpu.label,
            summary="its copies must cross between NUMA nodes",
            evidence=remote,
            causes=["taskset, numactl or the batch system bound this process to another node"],
            advice="Bind the program to the cores that `nvidia-smi topo -m` lists for the card.",
        )


def _throttling(gpu: Gpu) -> Iterator[Finding]:
    causes = [cause for reason, cause in _THROTTLES.items() if reason in gpu.throttling]
    advice = "Check its fans, its airflow and its power cables."
    limit, default = gpu.power_limit_w, gpu.default_power_limit_w
    # Any card reaches its default power limit when it works hard.
    if "sw_power_cap" in gpu.throttling and limit and default and limit < 0.9 * default:
        advice = f"{advice * bool(causes)} `nvidia-smi -pl {default}` restores the limit.".strip()
        causes.append(f"its power limit is {limit} W, where the default is {default} W")
    if causes:
        yield Finding(
            code="throttled",
            subject=gpu.label,
            summary="its clocks are held down",
            evidence=[f"the driver reports {', '.join(gpu.throttling)}"],
            causes=list(dict.fromkeys(causes)),
            advice=advice,
        )


def _link(gpu: Gpu) -> Iterator[Finding]:
    link, best, evidence = gpu.link, gpu.best_link, []
    if (
        gpu.loaded
        and link
        and best
        and (link.generation < best.generation or link.width < best.width)
    ):
        evidence.append(f"it ran at {link} while copying, and can do {best}")
    if gpu.replays > _REPLAYS:
        evidence.append(f"{gpu.replays} packets had to be sent again while it was measured")
    if evidence:
        yield Finding(
            code="pcie-degraded",
            subject=gpu.label,
            summary="its PCIe link is degraded",
            evidence=evidence,
            causes=["a badly seated card or riser", "a slot that has fewer lanes, or shares them"],
            advice="Compare LnkSta with LnkCap in `lspci -vv`. Reseat the card, or move it.",
        )


def _of_host(host: Host) -> Iterator[Finding]:
    if host.driver_error:
        yield Finding(
            code="driver",
            subject=host.label,
            summary="the NVIDIA driver does not work",
            evidence=[host.driver_error],
            causes=["it was upgraded without a reboot", "a hung card is blocking it"],
            advice="Try `nvidia-smi`, look in `dmesg`, and reboot.",
        )
    quota, throttled = host.cpu_quota, host.cpu_throttled_share or 0
    if quota is not None and quota < host.cores and throttled > _THROTTLED_PERIODS:
        yield Finding(
            code="cpu-quota",
            subject=host.label,
            summary="a cgroup's CPU quota keeps stalling its programs",
            evidence=[f"its quota of {quota:g} cores has run out in {throttled:.0%} of periods"],
            causes=[f"libraries start a thread for each of the {host.cores} cores that they see"],
            advice="Raise the quota, or use `trimtab run`, which sizes thread pools to fit it.",
        )
    total = host.memory_limit_bytes or host.memory_bytes
    if host.available_bytes < _LOW_MEMORY * total:
        whose = "the cgroup's " if host.memory_limit_bytes else ""
        yield Finding(
            code="memory-low",
            subject=host.label,
            summary="its memory is nearly used up",
            evidence=[
                f"{format_size(host.available_bytes)} of {whose}{format_size(total)} is left"
            ],
            causes=["other programs, or files in /dev/shm, hold the rest"],
            advice="Free some memory, or ask for more.",
        )
    much = max(_MUCH_FREE_BYTES, _MUCH_FREE * host.memory_bytes / max(1, len(host.nodes)))
    if broken := [n for n in host.nodes if n.free_bytes > much and n.unbroken_share < _UNBROKEN]:
        yield Finding(
            code="memory-fragmented",
            subject=host.label,
            summary="its free memory is fragmented, which slows pinning and large allocations",
            evidence=[settings.fragmentation(node) for node in broken],
            causes=["a long uptime with much file or network traffic"],
            advice="As root, write 1 to /proc/sys/vm/compact_memory, or reboot. Keep memory pools"
            " on, so that programs seldom allocate.",
        )
    # The usual limit is small, and CUDA's own pinning is not held to it.
    locked = host.locked_limit_bytes
    if host.infiniband and locked is not None and locked < _ENOUGH_LOCKED:
        yield Finding(
            code="locked-memory",
            subject=host.label,
            summary="too little memory may be locked for InfiniBand, which MPI and NCCL use",
            evidence=[f"`ulimit -l` allows {format_size(locked)}"],
            causes=["the limit was inherited from a daemon or a container"],
            advice="Set memlock to unlimited in limits.conf, the service or the container.",
        )
