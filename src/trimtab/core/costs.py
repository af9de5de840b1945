"""What has been measured, and what it predicts for sizes that have not been."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field

#: Samples kept for one size: enough for the median to shrug off three outliers.
_SAMPLES = 7
_POINTS = 256
#: A time is extrapolated by at most this factor in size. Further out, which device is faster
#: may well have changed, so the work counts as unmeasured.
_MAX_EXTRAPOLATION = 4
#: A link's present speed is the mean of about this many copies. Later ones are only sampled.
_RECENT = 20
#: Copies this many times smaller than a card's usual replica do not count. Their latency would
#: make large ones seem too costly ever to be tried.
_SMALL = 16
#: What a link is taken to do before it has been measured: PCIe 3.0 x16, roughly.
_LATENCY_S = 50e-6
_BYTES_PER_S = 10e9


@dataclass(slots=True)
class Point:
    """The measurements for one set of shapes."""

    size: int
    samples: list[float] = field(default_factory=list)
    #: The time of a process's first call, which may include compiling and loading.
    first: float | None = None

    def typical(self) -> float:
        if len(self.samples) >= 3:
            return sorted(self.samples)[(len(self.samples) - 1) // 2]
        # Too few for a median. Disturbances only ever add time.
        return min(*self.samples, math.inf if self.first is None else self.first)


class Curve:
    """Seconds or bytes, against the size of the arguments."""

    __slots__ = ("_by_size", "changed", "points")

    def __init__(self, points: dict[str, Point] | None = None) -> None:
        self.points = points or {}
        #: It has measurements that the history lacks.
        self.changed = False
        self._by_size: list[Point] | None = None

    def add(self, shape: str, size: int, value: float, *, first: bool = False) -> None:
        point = self.points.get(shape)
        if point is None:
            if len(self.points) >= _POINTS:
                del self.points[next(iter(self.points))]
            point = self.points[shape] = Point(size)
        if not point.samples:
            self._by_size = None
        self.changed = True
        if first:
            point.first = value
        else:
            point.samples.append(value)
            del point.samples[:-_SAMPLES]

    def count(self, shape: str) -> int:
        point = self.points.get(shape)
        return len(point.samples) if point else 0

    def first_call(self, shape: str) -> float | None:
        point = self.points.get(shape)
        return point.first if point else None

    def covers(self, size: int) -> bool:
        """Whether `size` is among the measured sizes, or near them."""
        known = self._sorted()
        return (
            bool(known)
            and known[0].size <= size * _MAX_EXTRAPOLATION
            and size <= known[-1].size * _MAX_EXTRAPOLATION
        )

    def seconds(self, shape: str, size: int) -> float | None:
        """The typical time, along a power law through the nearest measurements."""
        point = self.points.get(shape)
        if point is not None and point.samples:
            return point.typical()
        if not self.covers(size):
            return None
        near, far = self._neighbours(size)
        if not (near.size and size):
            return near.typical()
        power = 1.0
        if far is not None and far.size:
            rise = math.log(max(far.typical(), 1e-9) / max(near.typical(), 1e-9))
            power = min(3.0, max(0.0, rise / math.log(far.size / near.size)))
        return float(near.typical() * (size / near.size) ** power)

    def peak(self, shape: str, size: int) -> int | None:
        """The most memory seen, as a fixed part plus a part that grows with the size."""
        point = self.points.get(shape)
        if point is not None and point.samples:
            return int(max(point.samples))
        if not self._sorted():
            return None
        near, far = self._neighbours(size)
        base = max(near.samples)
        if far is None:
            return int(base * size / near.size) if near.size else int(base)
        slope = max(0.0, (max(far.samples) - base) / (far.size - near.size))
        return max(0, int(base + slope * (size - near.size)))

    def sizes(self) -> list[int]:
        return [point.size for point in self._sorted()]

    def _sorted(self) -> list[Point]:
        if self._by_size is None:
            distinct = {p.size: p for p in self.points.values() if p.samples}
            self._by_size = [distinct[size] for size in sorted(distinct)]
        return self._by_size

    def _neighbours(self, size: int) -> tuple[Point, Point | None]:
        """The two points to draw a line through; the nearer one first."""
        known = self._sorted()
        above = bisect_left(known, size, key=lambda point: point.size)
        if 0 < above < len(known):
            low, high = known[above - 1], known[above]
            return (low, high) if size * size < low.size * high.size else (high, low)
        # Outside the range, two points close together would give a slope that is mostly noise.
        end, *rest = known if above == 0 else known[::-1]
        apart = (p for p in rest if abs(p.size - end.size) * 4 >= max(p.size, end.size))
        return end, next(apart, None)


class Family:
    """The costs of one task's code with one set of dtypes, on each kind of device."""

    __slots__ = (
        "_highest",
        "curves",
        "host_share",
        "most_rows",
        "name",
        "paged_fill",
        "ran_out",
        "spent",
        "traced",
        "verdicts",
        "warm",
    )

    def __init__(self, name: str = "") -> None:
        self.name = name
        self.curves: dict[str, Curve] = {}
        #: Working memory as fake tensors showed it. It is used until there is a measurement.
        self.traced = Curve()
        #: A call has run out of GPU memory, so its measured peaks are not the whole story.
        self.ran_out = False
        #: The share of a card that a paged piece's rows may take, after bigger pieces have failed.
        self.paged_fill = math.inf
        #: The most rows for a run on a GPU, if its kernels have refused more.
        self.most_rows: int | None = None
        #: The driver's, which lapse with these costs: whether pieces have added up to the whole.
        self.verdicts: dict[object, str | None] = {}
        #: The share of its latest GPU run for which the body kept a core busy.
        self.host_share = 0.0
        #: The devices that have had their first call in this process.
        self.warm = 0
        #: Seconds of work in this process. Exploring may cost a share of them.
        self.spent = 0.0
        self._highest: dict[int, float] = {}

    def is_novel(self, numbers: dict[int, int | float]) -> bool:
        """Whether a numeric argument, which may be a size, is well above all that GPUs have run."""
        return any(abs(n) > 1.25 * self._highest.get(i, -1) for i, n in numbers.items())

    def note(self, numbers: dict[int, int | float]) -> None:
        if self.is_novel(numbers):
            for index, number in numbers.items():
                self._highest[index] = max(float(abs(number)), self._highest.get(index, 0))

    def curve(self, name: str) -> Curve:
        curve = self.curves.get(name)
        if curve is None:
            curve = self.curves[name] = Curve()
        return curve

    def peaks(self, kind: str) -> Curve:
        return self.curve(f"memory on {kind}")

    def floors(self, kind: str) -> Curve:
        """Lower bounds on memory, from calls that ran out. `first` is the need of one that fit."""
        return self.curve(f"floor on {kind}")

    def paged_floors(self, kind: str) -> Curve:
        """The same for paged runs, from calls with an operator that was too big for the card."""
        return self.floors(f"{kind} paged")

    def record(self, device: int, kind: str, shape: str, size: int, seconds: float) -> None:
        first = not self.warm >> device & 1
        self.warm |= 1 << device
        self.spent += seconds
        self.curve(kind).add(shape, size, seconds, first=first)


class Link:
    """The time that copies take in one direction, over one card's bus."""

    __slots__ = (
        "_bytes",
        "_count",
        "_curve",
        "_least",
        "_reported",
        "_seconds",
        "_warm",
        "per_byte",
    )

    def __init__(self, curve: Curve) -> None:
        self._curve = curve
        self._warm = False
        sizes = curve.sizes()
        #: Running means of the latest copies, and how many have gone into them.
        self._bytes = float(max(1, sizes[-1]) if sizes else 1 << 20)
        self._seconds = self.seconds(int(self._bytes))
        self._count = _SAMPLES if sizes else 0
        #: What a byte has taken of late, contention for the bus included.
        self.per_byte = self._reported = self._seconds / self._bytes
        self._least = self.per_byte if sizes else math.inf

    @property
    def slowdown(self) -> float:
        return self.per_byte / self._least if self._least else 1.0

    def record(self, nbytes: int, seconds: float, usual_bytes: int = 0) -> bool:
        """Record a copy. True if the speed has halved or doubled since True was last returned."""
        if _SMALL * nbytes <= usual_bytes:
            return False
        is_first, self._warm = not self._warm, True
        self._count += not is_first
        if self._count < _RECENT or not self._count % _SAMPLES:
            size = _bucket(nbytes)
            self._curve.add(str(size), size, seconds * size / nbytes, first=is_first)
        if not (is_first and self._count):
            weight = 1 / _RECENT if self._count > _RECENT else 1 / (self._count or 1)
            self._bytes += weight * (nbytes - self._bytes)
            self._seconds += weight * (seconds - self._seconds)
            self.per_byte = self._seconds / self._bytes
            if self.per_byte < self._least:
                self._least = self.per_byte
        if self._reported / 2 < self.per_byte < self._reported * 2:
            return False
        self._reported = self.per_byte
        return True

    def seconds(self, nbytes: int) -> float:
        if not nbytes:
            return 0.0
        size = _bucket(nbytes)
        known = self._curve.seconds(str(size), size)
        return _LATENCY_S + nbytes / _BYTES_PER_S if known is None else known * nbytes / size


def _bucket(nbytes: int) -> int:
    """Copies come in too many sizes to keep each, so they are scaled to a power of two."""
    return 1 << round(math.log2(nbytes))
