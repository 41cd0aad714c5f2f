"""Combine the coverage of all ranks and worlds, in a step that has the tests' install."""

from collections.abc import Sequence
from functools import partial

from slurm_launch.core.files import listing, tail
from slurm_launch.core.options import Trait
from slurm_launch.core.outcome import Outcome
from slurm_launch.core.protocol import Settings
from slurm_launch.core.run_options import RoleOptions
from slurm_launch.rundir.events import Finding, Notice, Problem
from slurm_launch.rundir.spec import Role
from slurm_launch.supervisor.attempt import Attempt
from slurm_launch.supervisor.cluster.watcher import ClusterWatcher
from slurm_launch.supervisor.steps.manager import StepManager
from slurm_launch.supervisor.steps.step import Purpose, StepRequest
from slurm_launch.supervisor.tasks import in_thread

_MIN_TIMEOUT = 600.0


async def wrap_up(
    attempt: Attempt,
    steps: StepManager,
    watcher: ClusterWatcher,
    sessions: Sequence[Settings],
    node: str,
    any_killed: bool,
) -> None:
    run = attempt.run
    measured = await in_thread(partial(listing, run.coverage))
    if not (sessions and measured):
        return
    if any_killed:
        attempt.warn("coverage lacks what the ranks that were killed had measured")
    left_out = RoleOptions.keys_with(Trait.JUDGED_ONLY)
    raw_options = {key: raw for key, raw in attempt.spec.judged.raw_options.items() if key not in left_out}
    for wanted in dict.fromkeys(session.coverage for session in sessions if session.coverage) or [""]:
        command = (sessions[-1].python, str(run.plugin), str(run.coverage), steps.launcher.node_root, wanted)
        step = await steps.start(StepRequest(Purpose.COVERAGE, Role("coverage", command, raw_options), (node,)))
        limit = max(attempt.options.test_timeout, _MIN_TIMEOUT)
        await attempt.clock.until(lambda step=step: step.down, step.changes, limit)  # type: ignore[misc]
        report = await in_thread(partial(tail, run.rank_log(step.name, 0), 1 << 20))
        if 0 not in step.exits or step.exits[0].code:
            await watcher.end_attempt_if_cluster_fault(suspicious=0 not in step.exits)
            summary = "coverage failed: " + report.rpartition("\n")[2]
            attempt.record(Problem(Outcome.FAILED, summary, (Finding("its output", report),)))
        elif report:
            attempt.record(Notice(f"coverage of all ranks:\n{report}"))
        await steps.end(step)
