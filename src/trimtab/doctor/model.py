"""What a checkup holds. A saved file is this as JSON, so every field has a type and bounds."""

from typing import Annotated, Final, Literal

from msgspec import Meta, Struct, field

FORMAT: Final = 1

Amount = Annotated[int, Meta(ge=0, le=1 << 62)]
Share = Annotated[float, Meta(ge=0, le=1)]
Figure = Annotated[float, Meta(ge=1e-12, le=1e24)]
#: By the names in `metrics`.
Figures = dict[str, Figure]


class Node(Struct):
    """A NUMA node."""

    index: Amount
    free_bytes: Amount
    #: How much of that lies in pieces of 2 MiB or more.
    unbroken_share: Share


class Host(Struct, kw_only=True):
    """None, or empty text, is what this system does not tell."""

    name: str
    cpu: str
    #: Those that this process may run on.
    cores: Amount
    memory_bytes: Amount
    #: What can be had now, within any cgroup's limit.
    available_bytes: Amount
    #: The cgroups' limits, and the share of periods in which the quota has stalled them.
    cpu_quota: Figure | None = None
    cpu_throttled_share: Share | None = None
    memory_limit_bytes: Amount | None = None
    #: `ulimit -l`; None is no limit.
    locked_limit_bytes: Amount | None = None
    infiniband: bool = False
    nodes: list[Node] = field(default_factory=list)
    #: The nodes that this process may take memory from.
    allowed_nodes: list[Amount] = field(default_factory=list)
    #: Versions and switches, which matter only where they differ.
    settings: dict[str, str] = field(default_factory=dict)
    #: Other programs were using its cores.
    busy: bool = False
    driver_error: str = ""
    figures: Figures = field(default_factory=dict)

    @property
    def label(self) -> str:
        return "host"


class Link(Struct, frozen=True):
    generation: Amount
    width: Amount

    def __str__(self) -> str:
        return f"PCIe {self.generation}.0 x{self.width}"


class Stall(Struct, frozen=True):
    """A step that took so long that time ran out."""

    step: str
    seconds: Figure


class Gpu(Struct, kw_only=True):
    #: As nvidia-smi numbers it.
    index: Amount
    name: str
    uuid: str = ""
    bus_id: str = ""
    memory_bytes: Amount = 0
    link: Link | None = None
    best_link: Link | None = None
    #: The link and the throttling were read while it worked. An idle card lowers both.
    loaded: bool = False
    #: PCIe packets that had to be sent again while it was measured.
    replays: Amount = 0
    throttling: list[str] = field(default_factory=list)
    power_limit_w: Amount | None = None
    default_power_limit_w: Amount | None = None
    node: Amount | None = None
    #: This process may run on none of the cores nearest to it.
    far: bool = False
    #: How many other processes hold it; and how it is known that one was at work, if so.
    neighbours: Amount = 0
    busy: str = ""
    error: str = ""
    stall: Stall | None = None
    #: The size of each copy and allocation.
    buffer_bytes: Amount = 0
    figures: Figures = field(default_factory=dict)
    #: Whether an ordinary wait keeps a core busy, and whether one on a blocking event does.
    waits_spin: bool | None = None
    blocking_waits_spin: bool | None = None

    @property
    def label(self) -> str:
        return f"GPU {self.index}"


Subject = Host | Gpu


class Skip(Struct, frozen=True):
    what: str
    why: str


class Checkup(Struct, kw_only=True):
    format: Literal[1]
    kind: Literal["doctor"]
    #: In ISO 8601.
    taken: str
    host: Host
    gpus: Annotated[list[Gpu], Meta(max_length=256)]
    skipped: list[Skip] = field(default_factory=list)
    #: How the examination's own process died, if it did.
    crash: str = ""

    @property
    def subjects(self) -> list[Subject]:
        return [self.host, *self.gpus]

    def skip(self, what: str, why: str) -> None:
        self.skipped.append(Skip(what, why))


class Finding(Struct, kw_only=True):
    code: str
    #: "host" or "GPU N".
    subject: str
    #: It is about the node in the compared file.
    elsewhere: bool = False
    summary: str
    evidence: list[str]
    #: The likeliest first.
    causes: list[str]
    advice: str


class Difference(Struct, frozen=True):
    subject: str
    setting: str
    here: str
    there: str
