"""Takes the state, the generators and the iterable to where a checkpoint left them, or refuses."""

from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from trimtab.checkpoints import compare, generators, items, loaders, memory, parts, rng
from trimtab.checkpoints.capture import Snapshot, place_text
from trimtab.checkpoints.edits import Edits
from trimtab.checkpoints.file import Checkpoint
from trimtab.checkpoints.libraries import is_a
from trimtab.checkpoints.parts import Kind, Part
from trimtab.checkpoints.restore import Restorer
from trimtab.checkpoints.watch import Watch
from trimtab.errors import TrimtabError, UsageError
from trimtab.logs import log
from trimtab.units import brief

_MOST_SHOWN = 10


def generators_of(snapshot: Snapshot, watch: Watch) -> dict[str, Any]:
    """The program's own generators that the iterable might shuffle with, by name."""
    own = {part.name(): part.value for part in watch.shufflers() if part.kind is Kind.GENERATOR}
    return own | {place_text(p): a.generator for p, a in snapshot.objects.items() if a.generator}


def randomness(snapshot: Snapshot, watch: Watch) -> dict[str, Any]:
    """All that may have been drawn at random, and settles the order of the items."""
    found = generators_of(snapshot, watch).items()
    own = {name: access.get() for name, each in found if (access := generators.of(each))}
    seeds = {name: part.slots[key] for name, part, key in _seeds(watch)}
    return {"global": rng.get(snapshot.gpu), "own": own, "seeds": seeds}


def has_other_items(saved: Checkpoint, sample: int | None) -> bool:
    theirs = saved.header.get("sample")
    return None not in (sample, theirs) and sample != theirs and not saved.header["finished"]


def check(
    saved: Checkpoint, now: Snapshot, length: int | None, sample: int | None, folder: Path
) -> None:
    header = saved.header
    ours = compare.outline(now.state)
    with _understood(folder):
        found = list(compare.differences(ours, header["outline"], compare.outline(header["state"])))
    if None not in (length, header["length"]) and length != header["length"]:
        found.insert(0, f"the loop has {length} items, but {header['length']} in the checkpoint")
    elif length is not None and header["length"] is None and length < header["position"]:
        found.insert(0, _too_short(length, saved))
    elif has_other_items(saved, sample):
        found.insert(0, "the loop has other items, or another order; sort them, or fix the seed")
    if found:
        raise refusal(folder, found)


def resume(
    saved: Checkpoint,
    now: Snapshot,
    watch: Watch,
    reader: items.Reader,
    state: MutableMapping[Any, Any],
    folder: Path,
) -> Iterator[Any]:
    """The items that are left. If it raises, `state` and the generators are as they were."""
    header, decode = saved.header, Restorer(saved.data).value
    before, backup = randomness(now, watch), now.fill(np.empty(now.nbytes, np.uint8))
    iterator: Iterator[Any] = iter(())
    try:
        with _understood(folder):
            origin, random = decode(header["origin"]), decode(header["random"])
            reader.draws.load(decode(header.get("draws")) or ())
            restorer = _restorer(saved, now, watch)
            edits = _edits(header.get("changes", {}), watch, restorer)
            rng.put(random, now.gpu)  # A trial, while all can still be undone.
            if not header["finished"]:
                _put_randomness(origin, now, watch)
        # First, since making the items that are skipped may draw numbers and edit the state.
        if not header["finished"]:
            iterator, skipped = reader.after(header["position"])
            if skipped < header["position"]:
                raise refusal(folder, [_too_short(skipped, saved)])
        if "changes" not in header:  # Format 1 has the position that has just been replayed.
            known = (each for each in now.owners().values() if loaders.is_known(each))
            restorer.unloaded.update(watch.graph.intersection(map(id, known)))
        try:
            for each in edits:
                each.reshape()
            with loaders.next_pass_kept(part.value for part in watch.shufflers()):
                restorer.load_objects(header["state"], state)
            for each in edits:
                each.build()
        except Exception as error:
            for undo in reversed(restorer.undo):
                undo()
            # This can only fail again at the same object, by when those before it are back.
            with suppress(Exception):
                Restorer(backup, now).load_objects(now.state, state)
            raise refusal(folder, [f"loading it raised {error!r}"]) from error
    except Exception:
        _put_randomness(before, now, watch)
        raise
    restorer.edit_the_rest()
    for each in edits:
        each.finish()
    restorer.set_generators()
    rng.put(random, now.gpu)
    if None not in (reader.first, header.get("first")) and reader.first != header["first"]:
        log.warning(
            "the first item of the loop in %s is not what it was, so the loop may repeat some items"
            " and miss others; seed whatever shuffles or changes them",
            folder,
        )
    if unsaved := header.get("unsaved"):
        log.warning("the checkpoint in %s lacks %s", folder, listing(unsaved))
    return iterator


def listing(names: list[str]) -> str:
    more = len(names) - _MOST_SHOWN
    return ", ".join(names[:_MOST_SHOWN]) + f" and {more} more" * (more > 0)


def _restorer(saved: Checkpoint, now: Snapshot, watch: Watch) -> Restorer:
    held = {part.name(): part.value for part in watch.parts(Kind.ARRAY)}
    homes = held | {place_text(place): array for _, place, array in now.exposed}
    # A metric that keeps lists has no tensor yet, but knows its device.
    devices: list[Any] = [getattr(each, "device", None) for each in held.values()]
    devices += [part.value for part in watch.parts(Kind.INERT)]
    gpus = (each for each in devices if is_a(each, "torch.device") and each.type == "cuda")
    blocks = memory.Blocks(saved.header.get("memory", []), homes)
    return Restorer(saved.data, now, blocks, next(gpus, None))


def _edits(changes: dict[str, Any], watch: Watch, restorer: Restorer) -> list[Edits]:
    for name in changes.keys() - watch.baselines.keys():
        log.warning("the %s is gone, so an inner loop may get other items; put it in state", name)
    watch.resume(changes)
    known = [name for name in changes if name in watch.baselines]
    return [Edits(watch.baselines[name], changes[name], restorer) for name in known]


def refusal(folder: Path, differences: list[str]) -> UsageError:
    lines = differences[:_MOST_SHOWN]
    if len(differences) > len(lines):
        lines.append(f"and {len(differences) - len(lines)} more")
    return UsageError(
        f"the checkpoint in {folder} does not match this loop:\n"
        + "".join(f"  {line}\n" for line in lines)
        + "It is left as it was. Undo the change, or use another folder to start again."
    )


@contextmanager
def _understood(folder: Path) -> Iterator[None]:
    """Around what takes a header's nodes on trust. A checksum does not vouch for their writer."""
    try:
        yield
    except Exception as error:
        raise TrimtabError(
            f"the checkpoint in {folder} makes no sense: {brief(repr(error))}. It is left as it"
            " was. Delete the newest file to go on from the one before."
        ) from error


def _too_short(length: int, saved: Checkpoint) -> str:
    return f"the loop has {length} items, but the checkpoint is after {saved.header['position']}"


def _seeds(watch: Watch) -> Iterator[tuple[str, Part, str]]:
    for part in watch.shufflers():
        yield from ((parts.slot_name(part, key), part, key) for key in parts.seeds(part))


def _put_randomness(states: dict[str, Any], snapshot: Snapshot, watch: Watch) -> None:
    rng.put(states["global"], snapshot.gpu)
    for name, each in generators_of(snapshot, watch).items():
        if name in states["own"] and (access := generators.of(each)):
            access.set(states["own"][name])
    for name, part, key in _seeds(watch):
        parts.put(part.value, key, states.get("seeds", {}).get(name, part.slots[key]))
