"""The settings in slurm.conf that bound how many steps may run at once, and which ports are open."""

import re
from typing import NamedTuple

from slurm_launch.backends.slurm_commands import call, release_of

_SLINGSHOT_STEPS = 3  # Of those that use the network. A fourth finds the card's resources taken.


class SiteConfig(NamedTuple):
    """The defaults are those of a site with no limits."""

    release: tuple[int, ...] = ()
    slingshot: bool = False
    single_node_vni: bool = False  # A step on one node takes a share of the network too.
    srun_ports: range = range(0)
    mpi_ports: range = range(0)

    @property
    def can_forgo_network(self) -> bool:
        """Whether srun has --network=no_vni."""
        return self.slingshot and self.release >= (23, 2)

    def steps_by_network(self, nodes: int) -> int:
        """How many steps a node can hold beside the agents'. 0 is no limit."""
        if not self.slingshot or (nodes == 1 and not self.single_node_vni):
            return 0
        return _SLINGSHOT_STEPS if self.can_forgo_network else _SLINGSHOT_STEPS - 1

    def steps_by_srun_ports(self, nodes: int) -> int:
        """How many sruns fit beside the agents' and the supervisor's own port. 0 is no limit."""
        if not self.srun_ports:
            return 0
        # Four, two more for each further 48 nodes, and one for the MPI plugin.
        each = 4 + 2 * ((nodes - 1) // 48) + 1
        return max(1, (len(self.srun_ports) - 1) // each - 1)


def port_range(text: str) -> range:
    """Slurm prints 0-0 for none."""
    found = re.match(r"([1-9]\d*)-(\d+)", text)
    return range(int(found[1]), int(found[2]) + 1) if found else range(0)


def parse_site_config(text: str) -> SiteConfig:
    def setting(name: str) -> str:
        found = re.search(rf"^{name} *= (.*)$", text, re.MULTILINE)
        return found[1].strip() if found else ""

    return SiteConfig(
        release=release_of(setting("SLURM_VERSION")),
        slingshot="slingshot" in setting("SwitchType"),
        single_node_vni=bool(re.search(r"single_node_vni(=all)?(,|$)", setting("SwitchParameters"))),
        srun_ports=port_range(setting("SrunPortRange")),
        mpi_ports=port_range(setting("MpiParams").partition("ports=")[2]),
    )


def read_site_config() -> SiteConfig:
    return parse_site_config(call(["scontrol", "show", "config"]).stdout)
