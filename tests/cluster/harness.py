"""slurmctld and N slurmd, each host with its own network, name, processes, /tmp and /dev/shm.

A host is a set of namespaces whose first process reads a pipe from us. When that pipe closes, even
because we were killed, the kernel ends all that runs there. No host has a route out.
"""

import functools
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from tests.cluster.features import FEATURES
from tests.cluster.waiting import until

PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter", "bindfs", "mpiexec", "setpriv")
USER, UID = "tester", 54321
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

CONFIG = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket={root}/munge/socket
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool/%n
SlurmctldPidFile={root}/state/slurmctld.pid
SlurmdPidFile={root}/spool/%n.pid
SlurmctldLogFile={root}/log/slurmctld.log
SlurmdLogFile={root}/log/%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=50
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
SlurmdTimeout=15
MessageTimeout=5
KillWait=5
# A site's habit that must not reach our steps: kill the other ranks 2 s after the first exits.
WaitTime=2
NodeName=n[1-{nodes}] CPUs=16 RealMemory=1000
"""
PARTITIONS = """
PartitionName=batch Nodes=ALL Default=YES PriorityTier=1 GraceTime=5
PartitionName=urgent Nodes=ALL PriorityTier=2
PartitionName=closed Nodes=ALL State=DOWN
"""


def why_unavailable(features=()):
    if os.geteuid():
        return "the test cluster needs root"
    missing = [name for name in PROGRAMS if not shutil.which(name, path=SYSTEM_PATH)]
    missing += [need for name in features for need in FEATURES[name].lacks(SYSTEM_PATH)]
    return f"the test cluster needs {', '.join(missing)}" if missing else ""


@functools.cache
def slurm_release():
    version = subprocess.check_output(["slurmctld", "-V"], env={"PATH": SYSTEM_PATH}, text=True, timeout=30)
    return tuple(map(int, version.split()[-1].split(".")[:2]))


class Cluster:
    """With `cache`, each node remembers look-ups in `shared` for that many seconds, as NFS does.

    `features` are names from features.py, and `settings` replace those of slurm.conf.
    """

    def __init__(self, nodes=3, cache=0, features=(), settings=None):
        self.nodes = [f"n{number}" for number in range(1, nodes + 1)]
        self.hostnames = {host: host for host in ("head", *self.nodes)}
        self.release = slurm_release()
        self._cache = cache
        self._own_settings = settings or {}
        self._feature_names = features
        self._holders = {}
        self._pids = {}

    def __enter__(self):
        # Not under /tmp, which each node has to itself.
        self.root = Path(tempfile.mkdtemp(prefix="slurm-", dir="/var/tmp"))
        self.shared = self.root / "shared"
        self.env = {"PATH": SYSTEM_PATH, "LANG": "C.UTF-8", "SLURM_CONF": str(self.root / "slurm.conf")}
        self._features = [FEATURES[name](self) for name in self._feature_names]
        try:
            self._write_files()
            self._hold("switch")
            self.check("switch", "sh", "-ec", "ip link add hub type bridge; ip link set hub up")
            self._boot("head")
            for feature in self._features:
                feature.prepare_head()
            self.start_controller()
            for node in self.nodes:
                self.power_on(node, wait=False)
            self.wait_until_idle()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for host in list(self._holders):
            self._release(host)
        for feature in self._features:
            feature.remove()
        shutil.rmtree(self.root)

    def _write_files(self):
        root = self.root
        root.chmod(0o755)
        for name in ("log", "state", "munge", "shared", *(f"spool/{node}" for node in self.nodes)):
            (root / name).mkdir(parents=True)
        self.shared.chmod(0o1777)
        lines = CONFIG.format(root=root, nodes=len(self.nodes)).strip().splitlines()
        self.settings = dict(line.split("=", 1) for line in lines if not line.startswith("#"))
        self.settings.update(self._own_settings)
        (root / "cgroup.conf").write_text("CgroupPlugin=disabled\n" if self.release >= (24,) else "")
        for feature in self._features:
            feature.configure()
        self._write_config()
        (root / "munge.key").write_bytes(os.urandom(128))
        (root / "munge.key").chmod(0o600)
        names = "".join(f"{self.address(host)} {name}\n" for host, name in self.hostnames.items())
        (root / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        (root / "resolv.conf").write_text("")
        account = f"{USER}:x:{UID}:{UID}::{self.shared}:/bin/bash\n"
        (root / "passwd").write_text(Path("/etc/passwd").read_text() + account)
        (root / "group").write_text(Path("/etc/group").read_text() + f"{USER}:x:{UID}:\n")

    def _write_config(self):
        settings = "".join(f"{key}={value}\n" for key, value in self.settings.items())
        (self.root / "slurm.conf").write_text(settings + PARTITIONS)

    def address(self, host):
        return f"10.91.0.{250 if host == 'head' else host[1:]}"

    def _hold(self, host):
        # The head keeps the machine's /proc, so that tests can signal the clients that they start there.
        proc = ["--mount-proc"] if host in self.nodes else []
        argv = ["unshare", "--net", "--uts", "--mount", "--pid", "--fork", *proc, "bash", "-c", "echo; read"]
        holder = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=self.env, cwd="/")
        self._holders[host] = holder
        holder.stdout.readline()
        self._pids[host] = int(Path(f"/proc/{holder.pid}/task/{holder.pid}/children").read_text())

    def _release(self, host):
        holder = self._holders.pop(host)
        holder.communicate(timeout=60)
        self._pids.pop(host, None)

    def _boot(self, host):
        self._hold(host)
        port, root = f"to-{host}", self.root
        link = f"ip link add {port} type veth peer name eth0 netns {self._pids[host]}"
        self.check("switch", "sh", "-ec", f"{link}; ip link set {port} master hub up", enter_pids=False)
        mac = f"02:00:00:00:00:{int(self.address(host).split('.')[-1]):02x}"  # The same after a reboot.
        lines = [
            f"hostname {self.hostnames[host]}",
            f"ip link set eth0 address {mac}; ip addr add {self.address(host)}/24 dev eth0",
            "ip link set eth0 up; ip link set lo up",
            *(f"mount --bind {root}/{name} /etc/{name}" for name in ("hosts", "resolv.conf", "passwd", "group")),
            # Slurm takes two answers of one munged for a replay, so each host has its own.
            f"mount -t tmpfs -o mode=755 none {root}/munge; cd {root}/munge",
            f"munged --force --key-file={root}/munge.key --socket=$PWD/socket --pid-file=$PWD/pid "
            f"--seed-file=$PWD/seed --log-file={root}/log/munged-{host}.log",
        ]
        if host != "head":
            lines.append("mount -t tmpfs none /tmp; mount -t tmpfs none /dev/shm")
        if host != "head" and self._cache:
            timeouts = ",".join(f"{kind}_timeout={self._cache}" for kind in ("attr", "entry", "negative"))
            lines.append(f"bindfs -o {timeouts} {self.shared} {self.shared}")
        self.check(host, "bash", "-ec", "\n".join(lines))

    def argv(self, host, words, cwd="/", user=False, enter_pids=True):
        enter = ["nsenter", f"--target={self._pids[host]}", "--net", "--uts", "--mount", *["--pid"] * enter_pids]
        become = ["setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups"] if user else []
        return [*enter, *become, "env", "-C", str(cwd), *map(str, words)]

    def check(self, host, *words, **how):
        argv = self.argv(host, words, **how)
        # Into a file, because a daemon would keep a pipe open.
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            done = subprocess.run(
                argv, env=self.env, stdin=subprocess.DEVNULL, stdout=output, stderr=output, timeout=90
            )
            output.seek(0)
            text = output.read()
        assert not done.returncode, f"{shlex.join(argv)}: {text}"
        return text.strip()

    def start_controller(self):
        self.check("head", "slurmctld")

    def stop_controller(self):
        self.check("head", "scontrol", "shutdown", "slurmctld")
        until(lambda: not any("slurmctld" in command for command in self.processes("head").values()))

    def power_off(self, node):
        self.set_link(node, "down")  # First, so that no connection is closed politely.
        self.check("switch", "ip", "link", "delete", f"to-{node}")
        self._release(node)

    def power_on(self, node, wait=True):
        self._boot(node)
        for feature in self._features:
            feature.prepare_node(node)
        self.check(node, "slurmd", "-c", "-N", node)
        if wait:
            self.wait_until_idle()

    def set_link(self, node, state):
        self.check("switch", "ip", "link", "set", f"to-{node}", state)

    def wait_until_idle(self):
        def states():
            return self.check("head", "sinfo", "-h", "-p", "batch", "-o", "%D %t")

        until(lambda: states() == f"{len(self.nodes)} idle", 120, states)

    def jobs(self):
        return self.check("head", "squeue", "-h", "-o", "%i %T").splitlines()

    def start_requeued(self, job):
        """Skip the two minutes that it would pend for."""
        until(lambda: f"{job} PENDING" in self.jobs())
        # Not at once: Slurm kills a job that starts again in the second of its requeue.
        self.check("head", "scontrol", "update", f"job={job}", "starttime=now+3")

    def processes(self, host):
        """Command lines by process id, of all that runs in a host's network."""
        network, found = os.readlink(f"/proc/{self._pids[host]}/ns/net"), {}
        for entry in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if os.readlink(entry / "ns/net") == network:
                    found[int(entry.name)] = os.fsdecode((entry / "cmdline").read_bytes()).replace("\0", " ")
        return found

    def strays(self):
        """Whatever runs on a node that is not the node's own."""
        own = ("unshare ", "bash -c echo; read", "munged ", "slurmd ", "bindfs ")
        commands = (command for node in self.nodes if node in self._pids for command in self.processes(node).values())
        return [command for command in commands if command and not command.startswith(own)]

    def kill_deadlocked_stepds(self):
        """libpmix 4.2 never gets through its finalize if a rank was killed while it connected, as under bare srun.

        That slurmstepd would keep its node from the next test.
        """
        for node in self.nodes:
            for pid, command in self.processes(node).items() if node in self._pids else ():
                with suppress(OSError):
                    alone = len(os.listdir(f"/proc/{pid}/task")) <= 2
                    if command.startswith("slurmstepd") and alone and "futex" in Path(f"/proc/{pid}/wchan").read_text():
                        os.kill(pid, signal.SIGKILL)

    def path_on(self, node, path):
        return Path(f"/proc/{self._pids[node]}/root{path}")
