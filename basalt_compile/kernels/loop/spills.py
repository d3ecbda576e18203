"""What a stage of a loop kernel leaves for later ones, in outputs that are not yet written.

A softmax spills its scores in its result while it finds their maximum, and then their exponentials while it sums those.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from basalt_compile.graph.node import Node
from basalt_compile.schedule.groups import Group, Member

WORTH_KEEPING = 4  # cycles: what needs so dear an operation is not computed again


def choose(group: Group, full: Mapping[Node, Member], stages: Sequence[list[Member]]) -> list[dict[Node, Member]]:
    """For each stage, the values that it spills, and in which outputs. `full` have a value at each step of a run."""

    def computed(members: Sequence[Member], known: Collection[Node] = ()) -> dict[Node, Member]:
        """The values that it takes to compute these members, last first, if those `known` are in memory."""
        found, wanted = {}, {access.source for member in members for access in member.reads}
        for node, member in reversed(list(full.items())):
            if (node in wanted or member in members) and node not in known:
                found[node] = member
                wanted.update(access.source for access in member.reads)
        return found

    backwards = range(len(stages))[::-1]
    born = {node: index for index in backwards for node in computed(stages[index])}
    free_until = {member: index for index, members in enumerate(stages) for member in members if member.node in full}
    spilled: list[dict[Node, Member]] = [{} for _ in stages]
    for index in backwards:
        known = {member.node for member in group.stored if born.get(member.node, index) < index}.union(*spilled[:index])
        for node, member in computed(stages[index], known).items():
            free = [out for out, until in free_until.items() if until >= index and out.node.dtype == node.dtype]
            again = free and born[node] < index and node in computed(stages[index], known)
            if again and any(each.cost >= WORTH_KEEPING for each in computed([member], known).values()):
                spilled[born[node]][node] = free[0]
                free_until[free[0]] = born[node]
                known.add(node)
    return spilled
