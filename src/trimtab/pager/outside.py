"""Keeps pages safe for code that takes their addresses or allocates without the dispatcher.

A page that is out has a valid address, so such code reads the right data wherever it is. What
remains is to keep it still while its address is known, and to count it as written. These wrappers
stay for the life of the process.
"""

import ctypes
import functools
import importlib.machinery
import os
import sys
import time
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

from trimtab.devices import errors
from trimtab.pager.hooks import OFF, untraced
from trimtab.pager.operators import tensors_in
from trimtab.pager.pager import Pager
from trimtab.pager.pages import Page
from trimtab.pager.policy import LEAST_BYTES

_C: Any = torch._C
Function = Callable[..., Any]
#: Each wrapper of a compiled function, by the id of that function, which it keeps alive.
_replaced: dict[int, Function] = {}


class Address(int):
    """What `data_ptr` returns. Its page stays where it is for as long as this object lives."""

    page: Page | None = None

    @classmethod
    def holding(cls, value: int, page: Page | None) -> "Address":
        address = cls(value)
        if page is not None:
            page.holds += 1
            address.page = page
        return address

    def __add__(self, offset: Any) -> Any:
        total = int.__add__(self, offset)
        return total if total is NotImplemented else self.holding(total, self.page)

    __radd__ = __add__

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)

    def __del__(self) -> None:
        if self.page is not None:
            self.page.holds -= 1


class Wrappers:
    def __init__(self, pager: Pager) -> None:
        self._pager = pager

    def install(self) -> None:
        tensor: Any = torch.Tensor
        storage: Any = torch.UntypedStorage
        for owner, name in (
            (tensor, "data_ptr"),
            (tensor, "const_data_ptr"),
            (storage, "data_ptr"),
        ):
            _wrap(owner, name, self._address)
        for name in ("_to_dlpack", "_to_dlpack_versioned"):
            _wrap(_C, name, self._exporting, "DLPack")
        if hasattr(tensor, "__dlpack_c_exchange_api__"):  # Without it, consumers use `__dlpack__`.
            del tensor.__dlpack_c_exchange_api__
        interface: Any = vars(tensor)["__cuda_array_interface__"]
        exported = self._exporting(interface.fget, "`__cuda_array_interface__`")
        tensor.__cuda_array_interface__ = property(exported)
        _wrap(storage, "_share_cuda_", self._exporting, "other processes")
        for name in ("_write_file", "_set_from_file"):
            _wrap(storage, name, self._foreign, False)
        for name in ("resize_", "new"):
            _wrap(storage, name, self._resizing)
        storage.__new__ = staticmethod(self._new_storage(storage.__new__))
        _wrap(_C._dynamo.guards, "_empty_strided_cuda", self._empty_strided)
        _wrap(_C, "_cuda_getCurrentBlasHandle", self._allocating)
        _wrap(torch.cuda.CUDAGraph, "capture_begin", self._capture, 1)
        _wrap(torch.cuda.CUDAGraph, "capture_end", self._capture, -1)
        for name in dir(_C):
            if name.startswith(("_nccl_", "_broadcast")):
                _wrap(_C, name, self._foreign, True)
        for kind in (torch._ops.OpOverload, torch._ops.OpOverloadPacket):
            _wrap(kind, "__call__", self._custom_operator)
        _wrap(importlib.machinery.ExtensionFileLoader, "exec_module", self._loading)
        for module in list(sys.modules.values()):
            self._wrap_extension(module)
        _rebind_imports()

    def _address(self, original: Function) -> Function:
        pager = self._pager

        def data_ptr(owner: Any) -> Any:
            if pager.hooks.mode == OFF or (storage := _storage_of(owner)) is None:
                return original(owner)
            # It does not fetch, since libraries take the address of each weight to find tied ones.
            with pager.section():
                page = pager.lend(storage, fetch=False)
                if page is not None:
                    pager.table.note_address(page)
                return Address.holding(original(owner), page)

        return data_ptr

    def _exporting(self, original: Function, holder: str) -> Function:
        pager = self._pager

        def export(owner: Any, *args: Any, **kwargs: Any) -> Any:
            if (storage := _storage_of(owner)) is not None:
                with pager.section():
                    if page := pager.lend(storage, fetch=True):
                        page.fixed_by = holder
                        # The consumer's streams are not among those that wait for the page.
                        pager.table.cards[page.device].mover.synchronize()
            return original(owner, *args, **kwargs)

        return export

    def _foreign(self, original: Function, fetch: bool) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            return self._call_foreign(original, args, kwargs, fetch=fetch, can_repeat=False)

        return call

    def _allocating(self, original: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            return self._call_foreign(original, args, kwargs, fetch=True, can_repeat=True)

        return call

    def _resizing(self, original: Function) -> Function:
        """A storage that is out has no allocator, so it comes back even if its address is known."""
        pager, allocate = self._pager, self._allocating(original)

        def call(storage: torch.UntypedStorage, *args: Any, **kwargs: Any) -> Any:
            if (page := pager.table.find(storage)) is not None and page.is_out:
                with pager.section():
                    if not page.fixed_by:
                        pager.press(page.device)
                        pager.bring(page, storage)
            if not storage.is_cuda:
                return original(storage, *args, **kwargs)
            return allocate(storage, *args, **kwargs)

        return call

    def _custom_operator(self, original: Function) -> Function:
        def call(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self._pager.hooks.mode == OFF or (can_repeat := _can_repeat(operator)) is None:
                return original(operator, *args, **kwargs)
            args = (operator, *args)
            return self._call_foreign(original, args, kwargs, fetch=True, can_repeat=can_repeat)

        return call

    def _call_foreign(
        self,
        function: Function,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        fetch: bool,
        can_repeat: bool,
    ) -> Any:
        """Its arguments, and all that it allocates, stay where they are until it returns."""
        pager = self._pager
        if pager.hooks.mode == OFF:
            return function(*args, **kwargs)
        held: list[Page] = []
        began = time.monotonic_ns()
        pager.table.foreign_calls.append(began)
        try:
            if storages := _storages_in([*args, *kwargs.values()]):
                with pager.section():
                    for storage in storages:
                        if page := pager.lend(storage, fetch=fetch):
                            page.holds += 1
                            held.append(page)
            if not (can_repeat and torch.cuda.is_initialized()) or pager.captures:
                return function(*args, **kwargs)
            device = held[0].device if held else torch.cuda.current_device()
            generator = torch.cuda.default_generators[device]
            state = generator.get_state()

            def attempt() -> Any:
                try:
                    return function(*args, **kwargs)
                except RuntimeError as error:
                    if errors.is_gpu_out_of_memory(error):
                        generator.set_state(state)
                    raise

            return pager.with_room(attempt, device)
        finally:
            pager.table.foreign_calls.remove(began)
            if held:
                with pager.section():
                    for page in held:
                        page.holds -= 1
                        if (now := page.ref()) is not None:
                            pager.table.page(now)  # It may have been resized.

    def _new_storage(self, original: Function) -> Function:
        def new(cls: type, *args: Any, **kwargs: Any) -> Any:
            device = kwargs.get("device")
            is_on_card = device is not None and torch.device(device).type == "cuda"
            is_sized = len(args) == 1 and isinstance(args[0], int) and cls is torch.UntypedStorage
            if self._pager.hooks.mode == OFF or not (is_on_card and is_sized):
                return original(cls, *args, **kwargs)
            with _C._DisableTorchDispatch(), _C.DisableTorchFunction():
                return torch.empty(args[0], dtype=torch.uint8, device=device).untyped_storage()

        return untraced(new)

    def _empty_strided(self, original: Function) -> Function:
        """Code from `torch.compile` allocates with this."""

        def empty_strided(size: Any, stride: Any, dtype: torch.dtype) -> Any:
            try:
                return original(size, stride, dtype)
            except RuntimeError as error:
                if not errors.is_gpu_out_of_memory(error):
                    raise
            return torch.empty_strided(size, stride, dtype=dtype, device="cuda")

        return empty_strided

    def _capture(self, original: Function, change: int) -> Function:
        """A graph keeps the addresses that it was captured with."""
        pager = self._pager

        def capture(*args: Any, **kwargs: Any) -> Any:
            if change > 0:
                pager.begin_capture()
            is_capturing = False
            try:
                result = original(*args, **kwargs)
                is_capturing = change > 0
                return result
            finally:
                if not is_capturing:
                    pager.end_capture()

        return capture

    def _loading(self, original: Function) -> Function:
        def exec_module(loader: Any, module: types.ModuleType) -> None:
            original(loader, module)
            self._wrap_extension(module)

        return exec_module

    def _wrap_extension(self, module: object) -> None:
        if type(module) is types.ModuleType and _takes_tensors(vars(module).get("__file__")):
            self._wrap_members(module, {id(module)})

    def _wrap_members(self, owner: Any, seen: set[int]) -> None:
        for name, member in list(vars(owner).items()):
            kind = type(member).__name__
            is_submodule = kind == "module" and member.__spec__ is None
            is_special = name.startswith(("__", "_pybind11")) and name != "__call__"
            if (is_submodule or kind == "pybind11_type") and id(member) not in seen:
                self._wrap_members(member, seen | {id(member)})
            elif kind in ("builtin_function_or_method", "instancemethod") and not is_special:
                _wrap(owner, name, self._foreign, True)


def _wrap(owner: Any, name: str, wrapper: Function, *options: Any) -> None:
    """Versions of PyTorch, and its builds, differ in which of these they have."""
    if (original := getattr(owner, name, None)) is not None:
        wrapped = functools.wraps(original)(untraced(wrapper(original, *options)))
        setattr(owner, name, wrapped)
        if isinstance(original, types.BuiltinFunctionType):
            _replaced[id(original)] = wrapped


def _rebind_imports() -> None:
    """`from module import function` may have come before the function was wrapped."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), types.ModuleType):
            names = object.__getattribute__(module, "__dict__")  # A lazy module must stay unloaded.
            for name, value in list(names.items()):
                if id(value) in _replaced:
                    names[name] = _replaced[id(value)]


@functools.cache
def _can_repeat(operator: Any) -> bool | None:
    """Whether a second try is safe. None if the pager need not see it, as with the profiler's."""
    is_packet = isinstance(operator, torch._ops.OpOverloadPacket)
    schemas = list(operator._schemas.values()) if is_packet else [operator._schema]
    if not schemas:
        return None
    namespace = schemas[0].name.partition("::")[0]
    # Each of `aten`'s kernels has a hook, and the pager's own operator is one of `prims`.
    if namespace in ("aten", "prims") or not any("Tensor" in str(each) for each in schemas):
        return None
    return "c10d" not in namespace and not any(each.is_mutable for each in schemas)


def _storage_of(owner: Any) -> torch.UntypedStorage | None:
    """That of a tensor or a storage, if it is on a card and big enough to be paged."""
    return next(iter(_storages_in([owner])), None)


def _storages_in(values: Iterable[Any]) -> list[torch.UntypedStorage]:
    found = [value for value in values if isinstance(value, torch.UntypedStorage)]
    with _C.DisableTorchFunction():
        found += [t.untyped_storage() for t in tensors_in(values) if _C._has_storage(t)]
    return [each for each in found if each.is_cuda and each.nbytes() >= LEAST_BYTES]


def _takes_tensors(path: object) -> bool:
    """Whether a file is a loaded extension, not PyTorch's own, that can be given tensors."""
    if not (isinstance(path, str) and path.endswith(".so")):
        return False
    if os.path.dirname(path) == os.path.dirname(torch.__file__):
        return False
    try:
        return hasattr(ctypes.CDLL(path, mode=os.RTLD_NOLOAD), "THPVariableClass")
    except OSError:
        return False
