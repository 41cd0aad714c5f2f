"""Start a step and see it through to its command; end it and see it gone."""

import os
import re
from collections.abc import Sequence

from slurm_launch.backends.base import StepRequest
from slurm_launch.backends.slurm_commands import UNREACHABLE
from slurm_launch.core.clock import Deadline, format_duration
from slurm_launch.core.codec import encode
from slurm_launch.core.events import NodePhase, Notice
from slurm_launch.core.files import tail, write_atomically
from slurm_launch.core.names import name_some
from slurm_launch.core.outcome import InstallError, LaunchError, Outcome, UsageError
from slurm_launch.core.processes import describe_exit
from slurm_launch.core.spec import Role
from slurm_launch.core.step import StepSpec
from slurm_launch.job.crew import STEWARDS, Crew
from slurm_launch.job.messages import order
from slurm_launch.job.runtime import Runtime
from slurm_launch.job.watchdog import Watchdog

CONTROLLER_PATIENCE = 900.0
_MIN_START_TIMEOUT = 60.0
_STEWARDS_START_TIMEOUT = 600.0
_REGISTRATION_PATIENCE = 120.0
_END_PATIENCE = 2.0
_SPARE_FILES = 64


class Steps:
    def __init__(self, runtime: Runtime, watchdog: Watchdog) -> None:
        self._runtime = runtime
        self._watchdog = watchdog
        self._count = 0
        requeued = f"r{runtime.restart}" if runtime.restart else ""
        self._attempt = f"{runtime.attempt.number}{requeued}"
        self._judged_env = {"PYTHONHASHSEED": str(runtime.ledger.info.hash_seed), "PYTHONUNBUFFERED": "1"}
        self.node_root = ""
        self._outage: Deadline | None = None  # Since a step was first refused for now.
        self._recovery: Deadline | None = None
        self._started_roles: set[str] = set()
        self._role_hosts = {
            role.name: list(dict.fromkeys(self.hosts_of(role) or runtime.allocation.nodes))
            for role in (runtime.spec.judged, *runtime.spec.services)
        }

    def hosts_of(self, role: Role) -> tuple[str, ...] | None:
        nodes = self._runtime.allocation.nodes
        return tuple(nodes[position] for position in role.placement) if role.placement else None

    def fill_in(self, text: str) -> str:
        """{ROLE.host} and {ROLE.hosts}. All other braces stay."""

        def addresses(match: re.Match[str]) -> str:
            nodes = self._role_hosts.get(match[1], [])[: None if match[2] else 1]
            return ",".join(map(self._runtime.allocation.address_of, nodes)) or match[0]

        return re.sub(r"\{([\w-]+)\.host(s?)\}", addresses, text) if self._runtime.spec.services else text

    def launch_stewards(self) -> None:
        runtime = self._runtime
        role = Role(STEWARDS, (), {key: raw for key, raw in runtime.spec.given.items() if key == "node-dir"})
        self._watchdog.stewards = self._launch(role, runtime.allocation.nodes, pytest=False)

    def _see_stewards_up(self) -> None:
        while (crew := self._watchdog.stewards) and not self._see_up(crew, _STEWARDS_START_TIMEOUT):
            self.launch_stewards()
        if crew and (hello := crew.peers[0].hello):
            self.node_root = hello.root

    def start(self, role: Role, hosts: tuple[str, ...] | None, pytest: bool = False) -> Crew:
        """Returns once every rank has passed the barrier."""
        crew = self.launch(role, hosts, pytest)
        return self.see_released(crew, role, hosts, pytest)

    def launch(self, role: Role, hosts: tuple[str, ...] | None, pytest: bool = False) -> Crew:
        if role.options.container_image:
            self._see_stewards_up()  # They make the directory that is to be mounted.
        return self._launch(role, hosts, pytest)

    def see_released(self, crew: Crew, role: Role, hosts: tuple[str, ...] | None, pytest: bool = False) -> Crew:
        self._see_stewards_up()
        options = role.options
        # The ranks bound their own waits. This limit is for a step that has no rank left to do so.
        limit = max(options.barrier_timeout, _MIN_START_TIMEOUT)
        while not self._see_up(crew, limit, options.setup_budget):
            crew = self._launch(role, hosts, pytest)
        return crew

    def _launch(self, role: Role, hosts: tuple[str, ...] | None, pytest: bool) -> Crew:
        runtime, run, options = self._runtime, self._runtime.run, role.options
        step = f"{role.name}-{self._attempt}.{self._count}"
        self._count += 1
        info = runtime.ledger.info
        given = dict(role.given, env=[f"{name}={self.fill_in(value)}" for name, value in options.env])
        if options.prepare:
            given["prepare"] = self.fill_in(options.prepare)
        spec = StepSpec(
            name=step,
            scope=f"{info.id.rpartition('-')[2]}-{self._attempt}",
            hosts=list(runtime.allocation.names),
            port=runtime.hub.port,
            token=runtime.spec.token,
            patience=runtime.spec.options.heartbeat_timeout,
            given=given,
            directory=info.directory,
            command=list(map(self.fill_in, role.command)),
            workers=list(map(self.fill_in, options.workers or ())),
            env=self._judged_env,
            rank_log=str(run.rank_log(step, "{}")),
            barrier=str(run.barriers / step),
            plugins=str(run.plugins) if pytest else "",
            coverage=str(run.coverage),
            scrub=options.scrub_mpi_env,
            artifacts=list(runtime.spec.options.artifacts),
            artifacts_dir=str(run.artifacts),
            orphan_marker=str(runtime.attempt.orphan_marker),
        )
        write_atomically(run.step_file(step), encode(spec), 0o600)
        program = "_steward" if role.name == STEWARDS else "_wrapper" if options.wrapper else "_rank"
        # bash keeps exported functions, such as `module`, which dash drops. An image may have only sh.
        shell = "/bin/sh" if options.container_image else "/bin/bash"
        launch = str(run.launch_script)
        request = StepRequest(
            step,
            (shell, launch, program, str(run.step_file(step)), *([launch] if options.wrapper else [])),
            run.step_log(step),
            hosts,
            None if role.name == STEWARDS else options,
            tuple(dict.fromkeys((info.directory, str(run.path), self.node_root))),
            self.node_root if options.container_image else "",
        )
        crew = runtime.crews[step] = Crew(step, role.name, runtime.hub, runtime.record)
        crew.listening = pytest
        try:
            crew.launchers = runtime.allocation.start(request)
        except FileNotFoundError as error:
            raise UsageError(f"cannot run {error.filename} on {os.uname().nodename}: it is not on PATH") from None
        return crew

    def _see_up(self, crew: Crew, start_limit: float, busy_limit: float = 0.0) -> bool:
        """False if the controller was away, and the step is to be launched again."""
        runtime = self._runtime
        log = runtime.run.step_log(crew.step)

        def fallen() -> set[int]:
            return (crew.exits.keys() | crew.lost) - crew.sent("Released")

        def broken() -> bool:
            if crew.peers and (hello := next(iter(crew.peers.values())).hello):
                self._check_file_limit(hello.size)
            # The stewards' srun outlives any one of them, so only its words tell.
            steward_failed = crew.role == STEWARDS and not crew.hosts and "Exited with exit code" in tail(log)
            return bool(fallen()) or crew.launcher_status() is not None or steward_failed

        in_time = runtime.wait(lambda: crew.hosts or broken(), start_limit) and runtime.wait(
            lambda: crew.all_sent("Released") or broken(), start_limit + busy_limit
        )
        if crew.all_sent("Released"):
            self._started_roles.add(crew.role)
            self._outage = self._recovery = None
            return True
        runtime.wait(lambda: crew.launcher_status() is not None, 1.0)  # For its last words.
        words = tail(log)
        if not crew.peers and self._refused_for_now(crew, words):
            self.end(crew)
            runtime.wait(lambda: False, 2.0)
            return False
        self._watchdog.clear_the_cluster(suspicious=True)
        if not in_time:
            here = name_some(map(crew.node_of, sorted(crew.peers))) or "no node"
            raise LaunchError(
                Outcome.BARRIER_FAILED,
                f"step {crew.step} did not start within {format_duration(start_limit)}; "
                f"{len(crew.peers)} ranks have called, from {here}\n{words}",
            )
        if dead := [rank for rank in crew.exits if rank in fallen()]:
            fate, output = describe_exit(crew.exits[dead[0]]), crew.remains[dead[0]].output
            raise InstallError(f"{crew.name(dead[0])} {fate} before its command\n{output}")
        raise self._launch_error(crew, words)

    def _refused_for_now(self, crew: Crew, words: str) -> bool:
        """A controller that has just restarted refuses steps, with any excuse, until the nodes register."""
        if "slurm-launch: " in words:
            return False
        if UNREACHABLE.search(words):
            self._recovery = Deadline(_REGISTRATION_PATIENCE)
        elif "Unable to create step" not in words:
            return False
        elif not self._recovery and crew.role in self._started_roles:
            self._recovery = Deadline(_REGISTRATION_PATIENCE)
        if self._recovery and not self._outage:
            self._outage = Deadline(CONTROLLER_PATIENCE)
            text = "Slurm's controller does not answer, or refuses a step for now; trying again"
            self._runtime.record(Notice(text, warning=True))
        return bool(self._recovery and self._outage and not self._recovery.passed and not self._outage.passed)

    def _launch_error(self, crew: Crew, words: str) -> LaunchError:
        run = self._runtime.run
        if f"{run.launch_script.name}: No such file" in words:
            return UsageError(f"the run directory {run.path} is not shared with every node\n{words}")
        ours = re.search(r"^slurm-launch: (.*)", words, re.MULTILINE)
        # What has worked once, or has got as far as calling us, was no mistake of the user's.
        worked = self._outage or crew.role in self._started_roles or (crew.hosts and not ours)
        outcome = Outcome.INFRASTRUCTURE if worked or "reach the supervisor" in words else Outcome.USAGE_ERROR
        return LaunchError(outcome, f"{ours[1] if ours else f'step {crew.step} could not start'}\n{words}")

    def _check_file_limit(self, ranks: int) -> None:
        needed = ranks + len(self._runtime.allocation.nodes) + _SPARE_FILES
        if needed > self._runtime.file_limit:
            raise UsageError(f"{ranks} ranks need {needed} open files on the batch node; raise `ulimit -Hn`")

    def end(self, crew: Crew, patience: float = _END_PATIENCE) -> None:
        """Returns once the ranks' processes are gone. srun takes longer, and is not waited for."""
        runtime = self._runtime
        crew.listening, crew.refusal = False, None
        crew.tell_all(order("End"))
        with runtime.unguarded():
            if not (crew.hosts and runtime.wait(lambda: crew.gone, patience)):
                crew.end_launchers()
        crew.hang_up()
        if crew.role != STEWARDS:
            for node in dict.fromkeys(crew.hosts):
                runtime.record(NodePhase(crew.step, node, "ended"))
        del runtime.crews[crew.step]
        runtime.ended = [ended for ended in (*runtime.ended, crew) if ended.launcher_status() is None]
        crew.peers, crew.remains = {}, {}


def spread(hosts: Sequence[str], ranks: int) -> tuple[str, ...]:
    """A smaller world, with a rank on each node in turn, but never more than the node has room for."""
    seen: dict[str, int] = {}
    turns = []
    for rank, host in enumerate(hosts):
        seen[host] = seen.get(host, 0) + 1
        turns.append((seen[host], rank))
    return tuple(hosts[rank] for rank in sorted(rank for _, rank in sorted(turns)[:ranks]))
