"""Values as bytes, which neither a task nor the caller can change behind Dask's back."""

import contextvars
import functools
import io
import pickle
import pkgutil
import threading
import traceback
import types
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import numpy as np
from tblib import pickling_support  # type: ignore[import-untyped]

from trimtab.backends.numpy import frozen
from trimtab.calls import failures
from trimtab.calls.handles import Handle
from trimtab.cluster import classes, variables
from trimtab.errors import TrimtabError, UsageError
from trimtab.values import introspect, tree
from trimtab.values.rewinding import global_name


class Parcel:
    """What Dask holds for a result, a version of a handle, or an argument of many calls."""

    def __init__(self, data: Any, failure: bytes | None = None) -> None:
        self.data = data
        #: The exception of the call that made it, which the calls that take it fail with.
        self.failure = failure
        #: On a worker, the object that its readers share. So its replicas on the cards last for as
        #: long as Dask keeps the parcel in that worker's memory.
        self.resident: Any = None
        self.lock = threading.Lock()

    def __reduce_ex__(self, protocol: Any) -> Any:
        data = pickle.PickleBuffer(self.data) if protocol >= 5 else bytes(self.data)
        return Parcel, (data, self.failure)

    def __sizeof__(self) -> int:
        return len(self.data) * (1 if self.resident is None else 2)


class Linked:
    """Travels apart from the arguments that refer to it, as handles and futures do."""


def pack(
    value: Any,
    what: str,
    link: Callable[[Any], Any] | None = None,
    copied: dict[type, None] | None = None,
) -> bytes:
    """`link` gives what stands for a handle, a future or a `Linked`.

    The classes that go by value are added to `copied`.
    """
    file = io.BytesIO()
    try:
        _Pickler(file, link, {} if copied is None else copied).dump(value)
    except (TrimtabError, MemoryError):
        raise
    except Exception as error:
        raise UsageError(f"{what} must be pickled to cross a cluster, but: {error}") from error
    return file.getvalue()


def unpack(data: Any, follow: Callable[[Any], Any] | None = None, home: Any = None) -> Any:
    """`follow` undoes `link`. Tensors go to the device `home`, by default the host."""
    return _Unpickler(data, follow, home).load()


def unpack_body(
    data: Any, follow: Callable[[Any], Any] | None = None
) -> tuple[Any, classes.States]:
    """A call's definition or function, and the states that the call's classes must have."""
    unpickler = _Unpickler(data, follow, None)
    return unpickler.load()[0], unpickler.states


def pack_error(error: BaseException) -> bytes:
    """With its traceback and causes; as text, if it would not come through as itself."""
    try:
        vars(error).pop(failures.MARK, None)  # The program has yet to see it.
        pickling_support.install(error)
        data = pack(error, "an exception")
        unpack(data)
    except Exception as obstacle:
        text = "".join(traceback.format_exception(error))
        return pickle.dumps(TrimtabError(f"{obstacle}. The task failed with:\n{text}"))
    return data


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self, file: io.BytesIO, link: Callable[[Any], Any] | None, copied: dict[type, None]
    ) -> None:
        super().__init__(file, protocol=5)
        self._link, self._copied = link, copied

    def reducer_override(self, obj: Any) -> Any:
        if self._link is not None and isinstance(obj, Handle | Future | Linked):
            return _follow, (self._link(obj),)
        if name := global_name(obj):  # Or `from random import shuffle` would take a copy along.
            return pkgutil.resolve_name, (name,)
        if type(obj) in (np.ndarray, np.memmap) and not (obj.flags.writeable or obj.flags.forc):
            return frozen, (np.array(obj),)  # NumPy's own copy would be writable.
        if isinstance(obj, np.memmap):
            return np.asarray(obj).__reduce_ex__(5)
        if isinstance(obj, contextvars.ContextVar):
            return variables.reduce(obj)
        if tree.kind_of(obj) in (tree.TENSOR, tree.STATEFUL):
            from trimtab.cluster import tensors

            return tensors.reduce(obj)
        if _lost_its_slots(type(obj)):
            return object.__new__, (type(obj),), vars(obj), None, None, _set_attributes
        reduced = super().reducer_override(obj)
        if reduced is not NotImplemented and isinstance(obj, type):
            classes.note_sent(obj)
            self._copied[obj] = None
        if reduced is not NotImplemented and _is_compiled(obj):
            # PyTorch can pickle the compiler's settings, but not the wrapper that they make.
            compiler = dict(introspect.closure(obj))["self"]
            return _compile, (compiler, obj._torchdynamo_orig_callable)
        return reduced


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: Any, follow: Callable[[Any], Any] | None, home: Any) -> None:
        super().__init__(io.BytesIO(data))
        self._follow, self._home = follow, home
        self.states = classes.States()

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if found is _follow:
            return self._follow
        if (module, name) == ("trimtab.cluster.tensors", "build"):
            return functools.partial(found, home=self._home)
        if (module, name) == ("cloudpickle.cloudpickle", "_class_setstate"):
            return functools.partial(self.states.add, found)
        return found


def _follow(link: Any) -> Any:
    """A name for the unpickler to replace."""


def _lost_its_slots(cls: Any) -> bool:
    """cloudpickle's copy of a class keeps attributes in a dictionary, which the original lacks."""
    slots = vars(cls).get("__slots__")
    if not slots or cls.__reduce__ is not object.__reduce__ or cls.__new__ is not object.__new__:
        return False
    members = (isinstance(member, types.MemberDescriptorType) for member in vars(cls).values())
    return "__dict__" in vars(cls) and "__dict__" not in slots and not any(members)


def _set_attributes(obj: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        object.__setattr__(obj, name, value)  # It may be frozen.


def _is_compiled(obj: Any) -> bool:
    is_function = isinstance(obj, types.FunctionType)
    return is_function and getattr(obj, "_torchdynamo_wrapper_id", None) == id(obj)


def _compile(compiler: Any, function: Any) -> Any:
    return compiler(function)
