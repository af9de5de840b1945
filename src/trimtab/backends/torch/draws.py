"""PyTorch's default generators as sources, and the kernels that route their draws.

The kernels come just before the devices' own, beneath autograd, autocast and modes, and are the
same for all threads. They are registered when a stream is first private, and stay, since another
thread may be in one at any time.
"""

import ctypes
import functools
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from trimtab import pager
from trimtab.backends.generators import scopes
from trimtab.backends.generators.base import Source, hook
from trimtab.backends.generators.scopes import HERE, PROCESS

_C: Any = torch._C
#: As they are before `generators.py` hooks them.
_GET, _SET, _SEED = _C.Generator.get_state, _C.Generator.set_state, _C.Generator.manual_seed
_KEY = "BackendSelect"
_BENEATH = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
#: An operator with such a kernel draws only through others.
_COMPOSITE = (_KEY, "CompositeImplicitAutograd", "CompositeExplicitAutograd")


class _Thread(threading.local):
    #: It is in a card's kernel, with its stream in place.
    is_drawing = False


_thread = _Thread()


class Default(Source):
    """The CPU's default generator. Each operator that draws there can be given another."""

    def __init__(self, real: torch.Generator) -> None:
        super().__init__()
        self.real = real
        self._address = real._cdata  # type: ignore[attr-defined]

    def is_same(self, generator: Any) -> bool:
        """A kernel gets another Python object for it."""
        return bool(generator._cdata == self._address)

    def generator_for(self, own: Any) -> Any:
        """The object that has that stream's state, for this thread to seed, save or restore."""
        return self._holder(own)

    def new(self, seed: int) -> Any:
        return _SEED(torch.Generator(self.real.device), seed)

    def get(self, own: Any) -> bytes:
        return _as_bytes(_GET(self._holder(own)))

    def exchange(self, own: Any, state: Any) -> bytes:
        holder = self._holder(own)
        with _C.DisableTorchFunction():
            tensor = torch.frombuffer(bytearray(state), dtype=torch.uint8)
        steps = functools.partial(_GET, holder), functools.partial(_SET, holder, tensor)
        # With no bytecode between them, no other thread begins a draw.
        return _as_bytes(tuple(map(operator.call, steps))[0])  # noqa: RUF015

    def route(self, on: bool) -> None:
        if on:
            _register()

    def _holder(self, own: Any) -> Any:
        return self.real if own is None else own


class Card(Default):
    """A card's default generator. Many kernels take no other, so streams take turns in it.

    That of the body which runs on the card stays there between operators, for the sake of
    extensions and CUDA graphs, which draw unseen.
    """

    def __init__(self, real: torch.Generator, index: int) -> None:
        super().__init__(real)
        self.device = index + 1
        self._tenant: Any = None
        #: Has the shared stream while another is the tenant.
        self._shared = torch.Generator(real.device)

    def generator_for(self, own: Any) -> Any:
        if self._is_home():
            self._admit(own)
        return self._holder(own)

    def vacate(self) -> None:
        with self.lock:
            self._admit(None)

    def draw(self, launch: Callable[[], Any]) -> Any:
        # The pager comes here with its lock held, from an operator that draws through another.
        with pager.lock(), self.lock:
            before = self._admit(scopes.find(self))
            _thread.is_drawing = True
            try:
                return launch()
            finally:
                _thread.is_drawing = False
                if not self._is_home():
                    self._admit(before)

    def _is_home(self) -> bool:
        run = HERE.run or getattr(scopes.current(), "run", None)
        return run is not None and run.device == self.device

    def _holder(self, own: Any) -> Any:
        return self.real if own is self._tenant else self._shared if own is None else own

    def _admit(self, own: Any) -> Any:
        before = self._tenant
        if own is not before:
            _SET(self._shared if before is None else before, _GET(self.real))
            _SET(self.real, _GET(self._holder(own)))
            self._tenant = own
        return before


CPU = Default(torch.default_generator)
_cards: list[Card] = []


def cards() -> list[Card]:
    """None until CUDA has started."""
    if not _cards and torch.cuda.is_initialized():
        made = [Card(real, index) for index, real in enumerate(torch.cuda.default_generators)]
        with PROCESS.lock:
            if not _cards:
                _cards.extend(made)
                for card in made:
                    scopes.add(card)
    return _cards


def source_of(generator: torch.Generator) -> Default | None:
    """None if it is no default generator, or this thread has its stream in there already."""
    if CPU.is_same(generator):
        return CPU
    card = next((card for card in cards() if card.is_same(generator)), None)
    if card is None or _thread.is_drawing:
        return None
    catch_up()
    return card


def catch_up() -> None:
    """Seed the cards as this thread's task, and those that called it, asked before CUDA started."""
    mine, kept = scopes.current(), HERE.scope
    if mine is None or not torch.cuda.is_initialized():
        return
    for scope in reversed([scope for scope in mine.lineage() if scope.deferred]):
        deferred, scope.deferred = scope.deferred, []
        HERE.scope = scope if scope.run is not None else mine
        try:
            for function in deferred:
                function()
        finally:
            HERE.scope = kept
            scopes.opened()


def drawing_operators() -> Iterator[Any]:
    for full in _C._dispatch_get_all_op_names():
        namespace, _, rest = full.partition("::")
        name, _, variant = rest.partition(".")
        if namespace != "aten" or any(
            _C._dispatch_has_kernel_for_dispatch_key(full, key) for key in _COMPOSITE
        ):
            continue
        overload = getattr(getattr(torch.ops.aten, name), variant or "default")
        if torch.Tag.nondeterministic_seeded in overload.tags or _place(overload) is not None:
            yield overload


def _place(overload: Any) -> int | None:
    names = [argument.name for argument in overload._schema.arguments]
    return names.index("generator") if "generator" in names else None


@functools.cache
def _register() -> Any:
    library = _C._dispatch_library("IMPL", "aten", "")
    for overload in drawing_operators():
        kernel = functools.partial(_kernel, overload._handle.redispatch_boxed, _place(overload))
        library.impl(overload.name(), _KEY, kernel, True)
    return library


@hook
def _kernel(launch: Any, place: int | None, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    keys = keys & _BENEATH
    with _C.DisableTorchFunction():
        if PROCESS.private:
            if keys.has(_C.DispatchKey.CUDA) and not _thread.is_drawing:
                tensors = (x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor))
                card = cards()[max(tensor.get_device() for tensor in tensors)]
                catch_up()
                return card.draw(lambda: launch(keys, *args, **kwargs))
            if place is not None and keys.highestPriorityTypeId() == _C.DispatchKey.CPU:
                given = args[place] if place < len(args) else kwargs.get("generator")
                if (given is None or CPU.is_same(given)) and (own := scopes.find(CPU)) is not None:
                    if place < len(args):
                        args = (*args[:place], own, *args[place + 1 :])
                    else:
                        kwargs["generator"] = own
        return launch(keys, *args, **kwargs)


def _as_bytes(state: torch.Tensor) -> bytes:
    """With no operator, which a mode would see."""
    with _C.DisableTorchFunction():
        return ctypes.string_at(state.data_ptr(), state.numel())
