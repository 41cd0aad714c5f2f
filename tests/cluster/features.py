"""Parts of a production site, for `Cluster(nodes, features=(...))`. They combine freely."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests import supplies
from tests.cluster.waiting import until

PYXIS_PREFIX = Path("/usr/local")
PYXIS_PLUGIN = PYXIS_PREFIX / "lib/slurm/spank_pyxis.so"


class Feature:
    """What one feature does at each stage of a cluster's life."""

    programs = ()

    def __init__(self, cluster):
        self.cluster = cluster
        self.root = cluster.root

    @classmethod
    def lacks(cls, path):
        """What this machine would need for it."""
        return [name for name in cls.programs if not shutil.which(name, path=path)]

    def configure(self):
        """Before slurm.conf is written."""

    def prepare_head(self):
        """Before slurmctld first starts."""

    def prepare_node(self, node):
        """Before each start of a node's slurmd."""

    def remove(self):
        """After every host has gone."""

    def mount_tmpfs(self, host, path):
        self.cluster.check(host, "mount", "-t", "tmpfs", "none", path)


class Gpus(Feature):
    """Four GPUs of type `fake` on each node. Slurm hands them out, and nothing can compute on them."""

    def configure(self):
        (self.root / "dev").mkdir()
        null = os.stat(os.devnull)
        for number in range(4):
            os.mknod(self.root / f"dev/gpu{number}", null.st_mode, null.st_rdev)
        (self.root / "gres.conf").write_text(f"Name=gpu Type=fake File={self.root}/dev/gpu[0-3]\n")
        self.cluster.settings["GresTypes"] = "gpu"
        self.cluster.settings["NodeName"] += " Gres=gpu:fake:4"


class Prolog(Feature):
    """A Prolog that fails on NODE while the file `cluster.root / "fail-prolog-NODE"` exists."""

    def configure(self):
        script = self.root / "prolog"
        script.write_text(f'#!/bin/sh\ntest ! -e "{self.root}/fail-prolog-$SLURMD_NODENAME"\n')
        script.chmod(0o755)
        self.cluster.settings["Prolog"] = script
        self.cluster.settings.setdefault("PrologFlags", "Alloc")


class Accounting(Feature):
    """slurmdbd, with the QOS `short` (10 minutes), `small` (1 node for a job) and `narrow` (1 node for a user)."""

    programs = ("slurmdbd", "mariadbd", "mariadb-install-db", "sacctmgr")

    def configure(self):
        munge = self.root / "munge/socket"
        conf = self.root / "slurmdbd.conf"
        conf.write_text(
            f"DbdHost=head\nSlurmUser=root\nAuthInfo=socket={munge}\n"
            "StorageType=accounting_storage/mysql\nStorageHost=127.0.0.1\nStorageUser=root\n"
            f"PidFile={self.root}/state/slurmdbd.pid\nLogFile={self.root}/log/slurmdbd.log\n"
        )
        conf.chmod(0o600)
        self.cluster.settings.update(
            AccountingStorageType="accounting_storage/slurmdbd",
            AccountingStorageHost="head",
            AccountingStoragePass=munge,
            AccountingStorageEnforce="limits,qos",
        )

    def prepare_head(self):
        check, data = self.cluster.check, self.root / "database"
        data.mkdir()
        self.mount_tmpfs("head", data)
        shared = ("--no-defaults", "--user=root", f"--datadir={data}", "--innodb-log-file-size=8M")
        check("head", "mariadb-install-db", *shared, "--skip-test-db")
        # The head's loopback is its own, so nothing else can reach a server that asks for no password.
        serving = (f"--socket={data}/socket", "--bind-address=127.0.0.1", "--skip-grant-tables")
        check("head", "setsid", "--fork", "mariadbd", *shared, *serving, f"--log-error={self.root}/log/database.log")
        # slurmdbd would create it, but MariaDB 11.8's connector is useless after a connection that has failed.
        create = ("mariadb-admin", "--no-defaults", serving[0], "create", "slurm_acct_db")
        until(lambda: self._succeeds(*create), what="the database")
        check("head", "slurmdbd")
        until(lambda: self._succeeds("sacctmgr", "-i", "add", "cluster", "test"), what="slurmdbd")
        limits = {"short": "MaxWall=10", "small": "MaxTRESPerJob=node=1", "narrow": "MaxTRESPerUser=node=1"}
        for name, limit in limits.items():
            check("head", "sacctmgr", "-i", "add", "qos", name, limit)
        check("head", "sacctmgr", "-i", "modify", "account", "root", "set", f"qos+={','.join(limits)}")

    def _succeeds(self, *words):
        argv = self.cluster.argv("head", words)
        return not subprocess.run(argv, env=self.cluster.env, capture_output=True, timeout=60).returncode


class Cgroups(Feature):
    """The kernel enforces --mem. Slurm's whole hierarchy is one new cgroup below ours, so it can touch no other."""

    _top = None

    @staticmethod
    def _ours():
        found = re.search(r"^\d+:memory:(.*)$", Path("/proc/self/cgroup").read_text(), re.MULTILINE)
        return found and Path("/sys/fs/cgroup/memory" + found[1])

    @classmethod
    def lacks(cls, path):
        ours = cls._ours()
        return [] if ours and os.access(ours, os.W_OK) else ["the memory controller of cgroup v1"]

    def configure(self):
        self._top = Path(tempfile.mkdtemp(prefix="slurm-", dir=self._ours()))
        (self.root / "cgroup/memory").mkdir(parents=True)
        (self.root / "cgroup.conf").write_text(
            f"CgroupPlugin=cgroup/v1\nCgroupMountpoint={self.root}/cgroup\nConstrainRAMSpace=yes\n"
        )
        del self.cluster.settings["DefMemPerCPU"]
        self.cluster.settings.update(TaskPlugin="task/cgroup", DefMemPerNode=2000)
        self.cluster.settings["NodeName"] = self.cluster.settings["NodeName"].replace("Memory=1000", "Memory=8000")

    def prepare_node(self, node):
        (self._top / node).mkdir(exist_ok=True)
        self.cluster.check(node, "mount", "--bind", self._top / node, self.root / "cgroup/memory")

    def remove(self):
        def removed():
            # A cgroup stays busy for a moment after its last process has gone.
            subprocess.run(["find", self._top, "-depth", "-type", "d", "-delete"], capture_output=True, timeout=60)
            return not self._top.exists()

        if self._top:
            until(removed, what=f"{self._top} to be free")


class PrivateTmp(Feature):
    """Each job has its own /tmp and /dev/shm."""

    def configure(self):
        (self.root / "job-tmp").mkdir()
        (self.root / "job_container.conf").write_text(f"BasePath={self.root}/job-tmp\n")
        self.cluster.settings.update(JobContainerType="job_container/tmpfs", PrologFlags="Contain")
        # PMIx 5 would keep its shared memory in slurmstepd's /tmp, where no task can see it, even under bare srun.
        self.cluster.env["PMIX_MCA_gds"] = "hash"

    def prepare_node(self, node):
        own = self.root / "job-tmp" / node  # Slurm adds the node's name to BasePath.
        own.mkdir(exist_ok=True)
        self.mount_tmpfs(node, own)


class Aliases(Feature):
    """Node nN has the hostname hostN, and only Slurm knows the name nN."""

    def configure(self):
        cluster = self.cluster
        cluster.hostnames.update({node: f"host{node[1:]}" for node in cluster.nodes})
        names = ",".join(cluster.hostnames[node] for node in cluster.nodes)
        addresses = ",".join(map(cluster.address, cluster.nodes))
        cluster.settings["NodeName"] += f" NodeHostname={names} NodeAddr={addresses}"


class FewPorts(Feature):
    """Ports for the agents' srun and two more, and a firewall that closes all others but Slurm's own.

    Steps reserve MPI ports, of which there are too few for two. Where Slurm can, jobs manage their own steps.
    """

    SRUN_PORTS = "60001-60016"

    def configure(self):
        self.cluster.settings.update(SrunPortRange=self.SRUN_PORTS, MpiParams="ports=12000-12001")
        if self.cluster.release >= (24, 5):
            self.cluster.settings.update(SlurmctldParameters="enable_stepmgr", PrologFlags="Contain")
            self.cluster.settings["MpiParams"] = "ports=12000-12099"  # A job then has two for each task.

    def prepare_node(self, node):
        """A node may not call a port outside the range. Answers come from Slurm's ports or the range, and pass."""
        open_ports = (f"{end} {ports}" for end in ("sport", "dport") for ports in ("6817-6819", self.SRUN_PORTS))
        rules = [f"ip rule add priority 1 ipproto tcp {ports} lookup main" for ports in open_ports]
        self.cluster.check(node, "sh", "-ec", "; ".join([*rules, "ip rule add priority 2 ipproto tcp prohibit"]))


class Pyxis(Feature):
    """Containers. `cluster.image` is Debian with Python, pytest and six. enroot's calls are in log/enroot.log."""

    programs = ("enroot", "debootstrap", "mksquashfs", "gawk")

    @classmethod
    def lacks(cls, path):
        return super().lacks(path) + ([] if PYXIS_PLUGIN.exists() else [str(PYXIS_PLUGIN)])

    def configure(self):
        root, cluster = self.root, self.cluster
        cluster.image = supplies.cached("pyxis-image", _make_image) / "image.sqsh"
        (root / "plugstack.conf").write_text(f"required {PYXIS_PLUGIN} runtime_path={root}/spool/pyxis\n")
        cluster.settings["SlurmdSpoolDir"] = root / "spool"  # enroot's PMIx hook does not expand %n.
        hooks = Path(shutil.copytree(PYXIS_PREFIX / "etc/enroot", root / "enroot")) / "hooks.d"
        shutil.copy(PYXIS_PREFIX / "share/enroot/hooks.d/50-slurm-pmi.sh", hooks)
        for hook in list(hooks.iterdir()):
            if hook.stem.endswith(("cgroups", "nvidia", "mellanox")):
                hook.unlink()
        (root / "bin").mkdir()
        (root / "bin/enroot").write_text(
            "#!/bin/sh\n"
            f'echo "$(hostname) $*" >>{root}/log/enroot.log\n'
            f"export SLURM_CONF={root}/slurm.conf ENROOT_SYSCONF_PATH={root}/enroot\n"
            "export ENROOT_ROOTFS_WRITABLE=${ENROOT_ROOTFS_WRITABLE:-yes}\n"
            f"export ENROOT_RUNTIME_PATH={root}/spool/run ENROOT_CACHE_PATH={root}/spool/cache\n"
            f"export ENROOT_DATA_PATH={root}/spool/containers\n"
            f'exec {PYXIS_PREFIX}/bin/enroot "$@"\n'
        )
        (root / "bin/enroot").chmod(0o755)
        cluster.env["PATH"] = f"{root}/bin:{cluster.env['PATH']}"  # pyxis finds enroot on slurmd's PATH.

    def prepare_node(self, node):
        self.mount_tmpfs(node, self.root / "spool")


def _make_image(directory):
    tree = directory / "tree"
    packages = "--include=python3-venv,python3-pytest,python3-six"
    supplies.run("debootstrap", "--variant=minbase", packages, "bookworm", tree)
    for unused in ("dev", "var/cache/apt", "var/lib/apt", "usr/share/doc", "usr/share/locale", "usr/share/man"):
        shutil.rmtree(tree / unused, ignore_errors=True)
    (tree / "dev").mkdir()
    # As in an image that has an MPI of its own.
    (tree / "etc/environment").write_text(
        "PATH=/usr/local/bin:/usr/bin:/bin\nOPAL_PREFIX=/image/mpi\nUCX_MODULE_DIR=/image/ucx\n"
    )
    supplies.run("mksquashfs", tree, directory / "image.sqsh", "-noI", "-noD", "-noF", "-no-xattrs")
    shutil.rmtree(tree)


FEATURES = {
    "gpus": Gpus,
    "prolog": Prolog,
    "accounting": Accounting,
    "cgroups": Cgroups,
    "private-tmp": PrivateTmp,
    "aliases": Aliases,
    "few-ports": FewPorts,
    "pyxis": Pyxis,
}
