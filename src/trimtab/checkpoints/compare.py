"""Whether a checkpoint fits the program's state, and if not, how they differ.

A shape may change as the loop runs: a history grows, and `None` becomes the best weights so far.
So a checkpoint also has the outline that the state had when the loop first began, and only what
has stayed the same from then until the save has to match.
"""

import functools
import json
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from trimtab.checkpoints.file import Node

#: What a value is: a text, or a dict of its "kind" and the outlines of its "parts".
Outline: TypeAlias = Any

_PLAIN = "a plain value"


def outline(node: Node, *, named: bool = True) -> Outline:
    """A container of plain values is one plain value, unless its keys are `named` parts."""
    if not isinstance(node, dict):
        return _PLAIN
    match node["type"]:
        case "array":
            return f"an array of {_dtype_name(node['dtype'])} with shape {tuple(node['shape'])}"
        case "tensor":
            return f"a tensor of {node['dtype']} with shape {tuple(node['shape'])}"
        case "sparse":
            return f"a sparse tensor with shape {tuple(node['shape'])}"
        case "handle":
            return {"kind": "a handle", "parts": {".get()": outline(node["value"], named=False)}}
        case "object":
            inner = outline(node["value"]) if node["checked"] else _PLAIN
            parts = inner["parts"] if isinstance(inner, dict) else {}
            if node.get("loader"):  # Format 1 has its position here, which need not match.
                return {"kind": node["kind"], "parts": None}
            return {"kind": node["kind"], "parts": parts | node["signature"]}
    items = [outline(item, named=False) for item in node.get("items", ())]
    if not (named and "keys" in node) and all(item == _PLAIN for item in items):
        return _PLAIN
    keys = (f"[{_key_text(key)}]" for key in node.get("keys", range(len(items))))
    kind = "a mapping" if "keys" in node else "a sequence"
    return {"kind": kind, "parts": dict(zip(keys, items, strict=True))}


def differences(now: Outline, first: Outline, saved: Outline, at: str = "state") -> Iterator[str]:
    if _kind(first) != _kind(saved):
        return
    if _kind(now) != _kind(saved):
        yield f"{at} is {_kind(now)}, but {_kind(saved)} in the checkpoint"
        return
    if isinstance(saved, str) or None in (now["parts"], first["parts"], saved["parts"]):
        return
    now, first, saved = now["parts"], first["parts"], saved["parts"]
    for key in saved:
        if key in first and key in now:
            yield from differences(now[key], first[key], saved[key], at + key)
        elif key in first:
            yield f"{at}{key} is only in the checkpoint"
    if at == "state" or first.keys() == saved.keys():
        for key in now:
            if key not in first and key not in saved:
                yield f"{at}{key} is not in the checkpoint"


@functools.lru_cache(maxsize=256)
def _dtype_name(text: str) -> str:
    return text if text.startswith("[") else str(np.dtype(text))


def _kind(outline: Outline) -> str:
    return outline if isinstance(outline, str) else str(outline["kind"])


def _key_text(key: Node) -> str:
    """A key as text, without the parts of its node that depend on the rest of the snapshot."""
    if not isinstance(key, dict):
        return repr(key)
    if "items" in key:
        parts = list(map(_key_text, key["items"]))
        return f"({', '.join(sorted(parts) if key['type'] == 'frozenset' else parts)})"
    return json.dumps({name: part for name, part in key.items() if name != "id"})
