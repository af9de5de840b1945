"""Arrays of HDF5, Zarr and xarray that `state` lists, and that a loop could update."""

import copy
from functools import partial
from typing import Any

import numpy as np

from trimtab.checkpoints.objects import Access
from trimtab.values import files
from trimtab.values.files import FileArray


def access(obj: Any) -> Access | None:
    file = files.of(obj)
    if file is None or not file.can_stream or file.why_read_only():
        return None
    kind = f"the elements of a {type(obj).__name__}"
    return Access(kind, partial(_get, file), partial(_set, file))


def _get(file: FileArray) -> dict[str, Any]:
    """A simulation often keeps its clock in an attribute or a coordinate."""
    elements = file.read(0, slice(None))
    return {"elements": elements, "attrs": _attributes(file), "coords": _coordinates(file)}


def _set(file: FileArray, saved: dict[str, Any]) -> None:
    node, elements = file.node, saved["elements"]
    if (elements.shape, elements.dtype) != (node.shape, node.dtype):
        raise ValueError(
            f"it holds {elements.dtype} with shape {elements.shape}, for a {type(node).__name__} of"
            f" {node.dtype} with shape {node.shape}"
        )
    file.write(0, slice(None), elements)
    _update(node.attrs, _attributes(file), saved["attrs"])
    if files.is_labelled(file):
        _update(node.coords, _coordinates(file), saved["coords"])
    file.flush()


def _attributes(file: FileArray) -> dict[str, Any]:
    return {k: copy.deepcopy(v) for k, v in file.node.attrs.items() if _is_plain([k, v])}


def _coordinates(file: FileArray) -> dict[str, Any]:
    variables = file.node.coords.variables if files.is_labelled(file) else {}
    found = {k: (v.dims, v.to_numpy().copy(), copy.deepcopy(v.attrs)) for k, v in variables.items()}
    return {name: parts for name, parts in found.items() if _is_plain([name, parts])}


def _update(target: Any, now: dict[str, Any], saved: dict[str, Any]) -> None:
    """Those that are the same keep what a value does not show, such as an encoding."""
    for key in now.keys() - saved.keys():
        del target[key]
    for key, value in saved.items():
        if key not in now or _exactly(now[key]) != _exactly(value):
            target[key] = value


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return value.dtype.kind in "biufcmMSU"
    return value is None or type(value) in (bool, int, float, str, bytes)


def _exactly(value: Any) -> Any:
    if type(value) in (list, tuple, dict):
        return list(map(_exactly, value.items() if type(value) is dict else value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype, value.shape, value.tobytes()
    return repr(value)
