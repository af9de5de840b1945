"""The contents of objects that are used again and again, walked only when they have changed."""

import threading
from itertools import chain
from typing import Any

from trimtab.values import files, overlap
from trimtab.values.contents import Contents
from trimtab.values.snapshot import State, is_number


class Found:
    """What one walk over some objects found."""

    def __init__(self, roots: list[Any], whole: Contents | None = None) -> None:
        self.whole = whole or Contents(roots[0] if len(roots) == 1 else roots)
        #: The contents of each root, by its id.
        self.roots = {id(r): Contents(r) if len(roots) > 1 else self.whole for r in roots}
        self._index: tuple[object, overlap.Index[None]] | None = None

    def index(self) -> overlap.Index[None]:
        """The memory that its arrays have now."""
        memory = self.whole.marks and self.whole.marks.memory()
        if self._index is None or self._index[0] != memory:
            inner = [x for x in map(files.memory_of, self.whole.foreign) if x is not None]
            self._index = (
                memory,
                overlap.index_of(self.whole.tensors + self.whole.all_arrays + inner),
            )
        return self._index[1]


class Tracked:
    """Some objects with their contents. Hold `lock` to move or replace their parts."""

    def __init__(self, roots: list[Any], whole: Contents | None = None) -> None:
        self.roots = roots
        self.lock = threading.RLock()
        self.found = Found(roots, whole)
        self.state = State(self.found.whole.parts())
        #: Counts all changes that `refresh` has found.
        self.version = 0
        #: Their tensors are not where they belong, so where they are says nothing of them.
        self.is_away = False

    @property
    def whole(self) -> Contents:
        return self.found.whole

    def mark(self) -> tuple[int, object]:
        """Changes when `refresh` finds a change, and when a tensor is written or rebound."""
        marks = self.found.whole.marks
        return self.version, marks and (marks.writes(), marks.memory())

    def refresh(self) -> bool:
        """Take in what has changed. True if anything has."""
        with self.lock:
            changes = self.state.changes()
            if changes is None or (changes and not all(map(is_number, chain(*changes)))):
                self.walk()
            elif changes:
                self.version += 1  # A step count or a learning rate says nothing of the contents.
            else:
                return False
        return True

    def walk(self) -> None:
        with self.lock:
            old, found = self.found, Found(self.roots)
            if self.is_away:
                found.whole.keep_home(old.whole)
                for key, contents in found.roots.items():
                    contents.keep_home(old.roots[key])
            self.found, self.state = found, State(found.whole.parts())
            self.version += 1
