"""What a stage of a loop kernel leaves for later ones, in outputs that are not yet written.

A softmax parks its scores in its result while it finds their maximum, and then their exponentials while it sums those.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

from basalt_compile.graph.node import Node
from basalt_compile.schedule.groups import Group, Member

WORTH_KEEPING = 4  # cycles: what needs so dear an operation is not computed again


def choose(group: Group, full: Mapping[Node, Member], stages: Sequence[list[Member]]) -> list[dict[Node, Member]]:
    """For each stage, the values that it parks, and in which outputs. `full` have a value at each step of a run."""

    def needed(members: Sequence[Member], known: Collection[Node] = ()) -> Iterator[Member]:
        """The members and their sources, last first, but for what is `known`, which may grow meanwhile."""
        wanted = {member.node for member in members}
        for member in reversed(group.members):
            if member.node in wanted and member.node not in known and (member in members or member.node in full):
                yield member
                if member.node not in known:
                    wanted.update(access.source for access in member.reads)

    backwards = range(len(stages))[::-1]
    born = {member.node: index for index in backwards for member in needed(stages[index])}
    free_until = {member: index for index, members in enumerate(stages) for member in members if member.node in full}
    parked: list[dict[Node, Member]] = [{} for _ in stages]
    for index in backwards:
        known = {member.node for member in group.stored if born.get(member.node, index) < index}.union(*parked[:index])
        for member in needed(stages[index], known):
            node = member.node
            if born[node] < index and any(each.cost >= WORTH_KEEPING for each in needed([member], known)):
                free = (out for out, until in free_until.items() if until >= index and out.node.dtype == node.dtype)
                if output := next(free, None):
                    parked[born[node]][node], free_until[output] = output, born[node]
                    known.add(node)
    return parked
