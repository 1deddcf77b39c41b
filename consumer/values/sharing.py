"""Keeps apart values that were put with an object in common.

Across a commit they have a copy each. So that the same holds within one transaction, the later
is given a copy of what they share, when either is next read. Until then the consumer may go on
filling in what it has just put.
"""

import copy
from collections import deque
from itertools import chain
from typing import Any, Final

from .kinds import ATOMS, PARTS, Form, attributes, form_of, set_attribute

# Values that were replaced are forgotten once their parts outnumber the others by this much.
GROWTH: Final = 3
PARTS_KEPT_MIN: Final = 10_000


class Sharing:
    """`values` is the transaction's, by key. None is looked into until one is read again."""

    def __init__(self, values: dict[Any, Any]) -> None:
        # The first two have the keys whose values are not in `_owners` yet.
        self.put: dict[Any, None] = {}  # In the order of their last puts.
        self.alone: dict[Any, None] = {}  # They shared nothing when they were loaded or put.
        self.groups: dict[Any, dict[Any, None]] = {}  # For a key, all that may share with it.
        self._values = values
        self._owners: dict[int, Any] = {}  # By the id of each part, its key.
        self._kept: list[Any] = []  # Those parts, so that no other object gets one's id.
        self._room = PARTS_KEPT_MIN

    def separate(self, key: Any) -> None:
        """Before the key's value is handed out."""
        if self.put:
            if self.alone or self._room < 0:
                self._catch_up()
            for each in self.put:
                self._look_into(each)
            self.put.clear()
        if key in self.groups:
            taken: dict[int, Any] = {}
            for each in self.groups[key]:
                del self.groups[each]
                self._values[each] = _own_copy(self._values[each], taken)
                self._note(each)

    def _look_into(self, key: Any) -> None:
        owners, waiting, others, met = self._owners, [self._values[key]], [], set()
        for part in waiting:
            if (parts := PARTS[type(part)]) is None:
                continue
            if (place := id(part)) in owners:
                if place in met or owners[place] != key:
                    others.append(owners[place])
                if owners[place] == key:  # It is there twice, or was in the key's last value.
                    met.add(place)
                    continue
            if type(part) is not tuple:
                owners[place] = key
                met.add(place)
                self._kept.append(part)
            self._room -= 1 + len(inner := parts(part))
            if not ATOMS.issuperset(map(type, inner)):
                waiting += inner
        if others:
            self._join(others, key)

    def _catch_up(self) -> None:
        keys, is_full = self.alone.copy(), self._room < 0
        self.alone.clear()
        if is_full:
            keys |= dict.fromkeys(self._owners.values())
            self._owners, self._kept, self._room = {}, [], 0
        for key in keys:
            if key not in self.put:
                self._note(key)
        if is_full:
            self._room = max(-GROWTH * self._room, PARTS_KEPT_MIN)

    def _note(self, key: Any) -> None:
        waiting, met = [self._values[key]], set()
        for part in waiting:
            if (parts := PARTS[type(part)]) and id(part) not in met:
                met.add(id(part))
                if type(part) is not tuple:
                    self._owners[id(part)] = key
                    self._kept.append(part)
                self._room -= 1 + len(inner := parts(part))
                if not ATOMS.issuperset(map(type, inner)):
                    waiting += inner

    def _join(self, others: list[Any], key: Any) -> None:
        members = [*dict.fromkeys(others), key]
        groups = {id(group): group for each in members if (group := self.groups.get(each))}
        joined = max(groups.values(), key=len, default={})
        for each in chain(*(group for group in groups.values() if group is not joined), members):
            joined[each], self.groups[each] = None, joined
        joined[key] = joined.pop(key)


def _own_copy(value: Any, taken: dict[int, Any]) -> Any:
    """The value itself where it can be, with a copy in place of each part that is taken."""
    kind: type = type(value)
    if (parts := PARTS[kind]) is None:
        return value
    if id(value) in taken and not isinstance(value, tuple):
        return _own_copy(copy.copy(value), taken)
    taken[id(value)] = value
    if ATOMS.issuperset(map(type, parts(value))):
        return value
    if isinstance(value, tuple):
        return tuple.__new__(type(value), [_own_copy(item, taken) for item in value])
    if isinstance(value, dict | list | deque):
        for at, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if (own := _own_copy(item, taken)) is not item:
                value[at] = own
    elif form_of(kind) is Form.MODEL:  # A copy of one has its own of these dicts.
        for fields in (vars(value), value.__pydantic_extra__, value.__pydantic_private__):
            _own_copy(fields, taken)
    else:
        for name, item in attributes(value).items():
            set_attribute(value, name, _own_copy(item, taken))
    return value
