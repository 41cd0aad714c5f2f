"""The programs that slurm-launch starts for itself. Each imports only its own code, since every rank starts here."""

from collections.abc import Sequence

from slurm_launch.core.outcome import Outcome
from slurm_launch.core.step import StepSpec


def supervise(words: Sequence[str]) -> Outcome:
    from slurm_launch.rundir.paths import RunDir
    from slurm_launch.supervisor.main import supervise

    return supervise(RunDir(words[0]).attempt(int(words[1])))


def agent(words: Sequence[str]) -> Outcome:
    from slurm_launch.node.agent import NodeAgent

    NodeAgent(StepSpec.read(words[0])).run()
    return Outcome.PASSED


def rank(words: Sequence[str]) -> Outcome:
    from slurm_launch.rank.parent import Parent

    if len(words) > 1:
        from slurm_launch.rank.wrapper import restore_environment

        restore_environment(words[1])
    Parent(StepSpec.read(words[0])).run()
    return Outcome.PASSED


def wrapper(words: Sequence[str]) -> Outcome:
    from slurm_launch.rank.wrapper import enter_wrapper

    enter_wrapper(*words)


def probe(words: Sequence[str]) -> Outcome:
    from pathlib import Path

    from slurm_launch.rank.doctor_probe import probe_this_rank

    probe_this_rank(Path(words[0]), words[1])
    return Outcome.PASSED
