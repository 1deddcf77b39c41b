"""From a state to the transactions that bring it one safe step nearer to the plan. No I/O."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from . import primaries
from .flow import bits
from .keyspace import Check, Delete, Put, Txn, Unwritten, pack
from .placement import State
from .problem import Problem
from .records import Assignment, encode_assignment
from .replicas import plan_replicas
from .room import ration


def decide(
    state: State, *, ready_at_once: bool, balance_primaries: bool = True, rationed: bool = False
) -> list[Txn]:
    """What the oldest member should commit, most urgent first; nothing if all is as it should be.

    The transactions may commit in any order, in part, or late: each checks all that it relies on
    about its items, and that its author still leads. Decide again once their effects are in view.
    """
    problem = Problem(ration(state) if rationed else state)
    if not problem.members:
        return []
    planned = plan_replicas(problem)
    steps, waiting = _steps(problem, planned, ready_at_once)
    if waiting and not steps:
        # Pushes can add up to a swap between full members, which cannot start. One alone can.
        planned = plan_replicas(problem, pushes_max=1)
        steps, _ = _steps(problem, planned, ready_at_once)

    if vacancies := {item: step.candidates for item, step in steps.items() if step.candidates}:
        chosen = primaries.choose_primaries(problem, vacancies)
    elif balance_primaries and not steps:
        chosen = primaries.balance_primaries(problem, planned)
        steps = {item: _Step(list(problem.groups[item]), 0) for item in chosen}
    else:
        chosen = {}

    parts = []
    for item in sorted(steps, key=lambda item: _urgency(problem, item)):
        after = steps[item].after
        if item in chosen:
            name = problem.members[chosen[item]].name
            after = [replace(a, primary=a.member == name) for a in after]
        parts.append(_write(state, problem.ids[item], after))
    parts += [_write(state, id, ()) for id in problem.deleted]
    leader = problem.members[0]
    leads = Check(state.keys.member(leader.name), create_revision=leader.create_revision)
    return pack((part for part in parts if part.ops), guard=(leads,))


class _Step(Struct):
    after: list[Assignment]  # A new one has no create revision.
    candidates: int  # Who may become primary; 0 if the primary stays.


def _steps(
    problem: Problem, planned: list[int], ready_at_once: bool
) -> tuple[dict[int, _Step], bool]:
    """The items that can change now, and whether any waits for room."""
    # Room that a removal makes is used only in a later round, so the order of commits is free.
    room = [limit - load for limit, load in zip(problem.limits, problem.loads, strict=True)]
    steps, waiting = {}, False
    for item, (group, present) in enumerate(zip(problem.groups, problem.present, strict=True)):
        plan = planned[item]
        if plan == present and present & problem.welcome[item] == present:
            leading = sum([a.primary for a in group])
            if leading == 1 and len(group) == present.bit_count():
                continue
        joining = [member for member in bits(plan & ~present) if room[member] > 0]
        waiting |= len(joining) < (plan & ~present).bit_count()
        if ready_at_once and present and not plan & present:
            del joining[max(problem.replicas[item] - 1, 1) :]  # An old member must stay for now.
        for member in joining:
            room[member] -= 1
        after = _regroup(problem, item, plan, joining, ready_at_once)
        candidates = _candidates(problem, item, plan, after)
        if candidates or tuple(after) != group:
            steps[item] = _Step(after, candidates)
    return steps, waiting


def _regroup(
    problem: Problem, item: int, plan: int, joining: list[int], ready_at_once: bool
) -> list[Assignment]:
    """The item's assignments with `joining` added, and those removed that it can safely lose."""
    number, replicas = problem.number, problem.replicas[item]
    kept = [a for a in problem.groups[item] if a.member in number]
    leaving = [a for a in kept if not plan >> number[a.member] & 1]
    ready = sum([a.ready for a in kept]) + ready_at_once * len(joining)
    for old in sorted(leaving, key=lambda a: (a.ready, a.primary)):
        if len(kept) + len(joining) <= replicas or (ready_at_once and joining and len(kept) == 1):
            break
        # A primary that is still recovering may be the nearest thing to a ready replica.
        promising = old.primary and problem.welcome[item] >> number[old.member] & 1
        if ready - old.ready >= replicas or not (old.ready or promising):
            kept.remove(old)
            ready -= old.ready

    replaced = [
        old.member
        for old in leaving
        if old in kept
        and not any(
            a.replaces == old.member and a.create_revision > old.create_revision for a in kept
        )
    ]
    for member in joining:
        name, replaces = problem.members[member].name, replaced.pop() if replaced else ""
        kept.append(Assignment(problem.ids[item], name, ready=ready_at_once, replaces=replaces))
    return kept


def _candidates(problem: Problem, item: int, plan: int, after: list[Assignment]) -> int:
    """The members best fitted to take over as primary, or 0 if none should."""
    welcome = problem.welcome[item]
    best, members, leading = (False, False, False), 0, []
    for assignment in after:
        bit = 1 << problem.number[assignment.member]
        rank = (assignment.ready, bool(bit & plan & welcome), assignment.create_revision > 0)
        if rank >= best:
            best, members = rank, bit | members if rank == best else bit
        if assignment.primary:
            leading.append(bit)
    if len(leading) == 1 and (leading[0] & welcome or best[:2] != (True, True)):
        return 0
    return members


def _urgency(problem: Problem, item: int) -> int:
    """Fail-over comes first, then repair, then new items, then moves."""
    group = problem.groups[item]
    if not group:
        return 2
    if not any(a.primary for a in group):
        return 0
    return 1 if len(group) < problem.replicas[item] else 3


def _write(state: State, id: str, after: Sequence[Assignment]) -> Txn:
    keys, item = state.keys, state.items.get(id)
    before = {a.member: a for a in state.assignments.get(id, ())}
    checks: list[Check | Unwritten] = [
        Check(keys.item(id), mod_revision=item.mod_revision if item else 0),
        Unwritten(keys.assignment(id, ""), state.revision),
    ]
    checks += [Check(keys.assignment(id, a.member), a.mod_revision) for a in before.values()]
    ops: list[Put | Delete] = []
    for new in after:
        if before.pop(new.member, None) != new:
            # If the member has gone, so has this lease, and etcd refuses the write.
            lease = state.members[new.member].lease
            ops.append(Put(keys.assignment(id, new.member), encode_assignment(new), lease))
    ops += [Delete(keys.assignment(id, member)) for member in before]
    return Txn(tuple(checks), tuple(ops))
