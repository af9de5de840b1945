"""Predicts each page's next use on one card, from the last time that the program did the same.

A step is an operator that uses or makes pages. The cursor is the earlier step that matches the
latest one, so the steps after the cursor are those expected next, and the distance from the cursor
to now is the program's period. Temporaries are new in each period, so each has a twin: the page
that was in its place the time before.
"""

from bisect import bisect_right
from collections.abc import Sequence

from trimtab.pager.pages import Page

#: A period longer than half of this is not learned.
_HISTORY = 200_000
#: How many of an operand's uses are tried as the cursor, and how far back each is compared.
_CANDIDATES, _CONTEXT = 6, 64
#: How many steps may be left out of a period, or be new in it, before the cursor is dropped.
_SKIPPED, _INSERTED = 4, 32


class Step:
    __slots__ = ("made", "operands", "operator")

    def __init__(self, operator: object, operands: Sequence[Page]) -> None:
        self.operator, self.operands = operator, operands
        self.made: Sequence[Page] = ()


class Forecast:
    def __init__(self) -> None:
        self.now = -1
        self.cursor: int | None = None
        #: Counts the times that the cursor has jumped.
        self.jumps = 0
        self._steps: list[Step] = []
        self._first = 0
        self._inserted = 0

    def __getitem__(self, index: int) -> Step:
        return self._steps[index - self._first]

    def begin(self, operator: object, operands: Sequence[Page]) -> Step | None:
        """Add a step. Returns the earlier one that it matches, if there is one."""
        like = self._advance(operator, operands)
        self._steps.append(Step(operator, operands))
        self.now = now = self.now + 1
        for page in operands:
            page.last, page.heir, page.due = now, None, -1
            page.uses.append(now)
        if like is not None:
            _pair(like.operands, operands)
        if len(self._steps) > _HISTORY:
            self._shorten()
        return like

    def peek(self, operator: object) -> Step | None:
        """What `begin` would return for an operator with no operands."""
        if self.cursor is None or self.cursor >= self.now:
            return None
        step = self[self.cursor + 1]
        return step if step.operator is operator and not step.operands else None

    def end(self, made: Sequence[Page], like: Step | None) -> None:
        self._steps[-1].made = made
        for page in made:
            page.born = page.last = page.written = self.now
            page.uses.append(self.now)
        if like is not None:
            _pair(like.made, made)

    def bury(self, page: Page) -> None:
        """Its heir will die at the same point, so is not worth evicting just before."""
        page.uses.append(self.now)
        page.twin = None

    def forget(self) -> None:
        self._first, self._steps, self.cursor = self.now + 1, [], None

    def distance(self, page: Page) -> int:
        """In how many steps it will be used. With no better guess, that is its age."""
        cursor = self.cursor
        if cursor is None or (page.twin is None and page.born > cursor):
            return self.now - page.last
        if page.due > cursor and page.due_since == self.jumps:
            return page.due - cursor
        due = _first_after(page.uses, cursor)
        if page.twin is not None:
            due = min(due, _first_after(page.twin.uses, cursor))
        if due == _NEVER:
            return self.now - page.last
        page.due, page.due_since = due, self.jumps
        return due - cursor

    def is_volatile(self, page: Page) -> bool:
        """Whether it is written in each period, so that a host copy of it does not last."""
        return self.cursor is None or page.written >= self.cursor

    def _advance(self, operator: object, operands: Sequence[Page]) -> Step | None:
        cursor = self.cursor
        if cursor is not None:
            for index in range(cursor + 1, min(cursor + 1 + _SKIPPED, self.now) + 1):
                if self._matches(index, operator, operands):
                    self.cursor, self._inserted = index, 0
                    return self[index]
        # A temporary would only lead to the layer before, and not to this layer's last time.
        lasting = [page for page in operands if cursor is None or page.born <= cursor]
        candidates = {
            index
            for page in lasting[:_CANDIDATES]
            for index in page.uses[-_CANDIDATES:]
            if index >= self._first and self._matches(index, operator, operands)
        }
        if candidates:
            self.cursor = max(candidates, key=lambda index: (self._context(index), index))
            self.jumps, self._inserted = self.jumps + 1, 0
            return self[self.cursor]
        self._inserted += 1
        if self._inserted > _INSERTED:
            self.cursor = None
        return None

    def _matches(self, index: int, operator: object, operands: Sequence[Page]) -> bool:
        step = self[index]
        if step.operator is not operator:
            return False
        if len(step.operands) != len(operands):  # With a smaller batch, some are not pages.
            return any(page in step.operands for page in operands)
        for then, now in zip(step.operands, operands, strict=True):
            # Two pages that both lived then, and still do, have different roles.
            is_other = then is not now and now.born < index and now.twin is not then
            if is_other and then.ref() is not None:
                return False
        return True

    def _context(self, index: int) -> int:
        """How many of the steps before `index` are like those before the one now beginning."""
        most = min(_CONTEXT, index - self._first)
        for back in range(most):
            if self[index - 1 - back].operator is not self[self.now - back].operator:
                return back
        return _CONTEXT

    def _shorten(self) -> None:
        dropped = len(self._steps) // 2
        self._first += dropped
        for page in {page for step in self._steps[:dropped] for page in step.operands}:
            del page.uses[: bisect_right(page.uses, self._first - 1)]
        del self._steps[:dropped]
        if self.cursor is not None and self.cursor < self._first:
            self.cursor = None


_NEVER = 1 << 62


def _first_after(uses: list[int], index: int) -> int:
    place = bisect_right(uses, index)
    return uses[place] if place < len(uses) else _NEVER


def _pair(earlier: Sequence[Page], later: Sequence[Page]) -> None:
    if len(earlier) == len(later):
        for then, now in zip(earlier, later, strict=True):
            if then is not now:
                then.heir, now.twin, then.twin = now, then, None
