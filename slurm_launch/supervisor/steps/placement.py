"""Where the ranks of each role go, what part of a node they get, and how other roles find them."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

from slurm_launch.core.step import Share
from slurm_launch.rundir.spec import Role, Spec


class Placement:
    """The roles on the allocation's nodes."""

    def __init__(self, spec: Spec, nodes: Sequence[str], address_of: Callable[[str], str]) -> None:
        self._nodes = nodes
        self._positions = {node: position for position, node in enumerate(nodes)}
        roles = (spec.judged, *spec.services) if spec.services else ()
        self._addresses = {role.name: list(map(address_of, self.nodes_of(role))) for role in roles}

    def hosts_of(self, role: Role) -> tuple[str, ...] | None:
        return tuple(self._nodes[position] for position in role.placement) if role.placement else None

    def nodes_of(self, role: Role) -> list[str]:
        return list(dict.fromkeys(self.hosts_of(role) or self._nodes))

    def fill_in(self, text: str) -> str:
        """{ROLE.host} and {ROLE.hosts}. All other braces stay."""

        def addresses(match: re.Match[str]) -> str:
            known = self._addresses.get(match[1], [])
            return ",".join(known if match[2] else known[:1]) or match[0]

        return re.sub(r"\{([\w-]+)\.host(s?)\}", addresses, text)

    def own_gpus(self, role: Role) -> int:
        """How many GPUs a role takes of each node's, where other roles have theirs. 0 is all."""
        wanted = role.options.gpus_per_node
        return int(wanted.rpartition(":")[2]) if wanted and role.first_gpus and self._addresses else 0

    def shares(
        self, role: Role, slots: Sequence[int], pool: Sequence[str], one_machine: bool, gpus_per_task: bool
    ) -> tuple[Share, ...]:
        """`slots` are empty for a step that is not kept to a part of the role's CPUs and GPUs."""
        gpu_count = self.own_gpus(role)
        if not (slots or gpu_count):
            return ()
        machines = ["" if one_machine else node for node in pool]
        slot_counts: Counter[str] = Counter()
        index_on_machine = []
        for machine in machines:
            index_on_machine.append(slot_counts[machine])
            slot_counts[machine] += 1
        by_node: dict[str, list[int]] = {} if slots else {node: [] for node in self.nodes_of(role)}
        for slot in slots:
            by_node.setdefault(pool[slot], []).append(index_on_machine[slot])
        shares = []
        for node, indices in by_node.items():
            first_gpu = role.first_gpus[self._positions[node]] if gpu_count else 0
            slot_count = slot_counts["" if one_machine else node]
            shares.append(
                Share(node, first_gpu, gpu_count, tuple((index,) for index in indices), slot_count, gpus_per_task)
            )
        return tuple(shares)
