"""`status` and `stacks`, which only ask."""

from collections.abc import Sequence
from contextlib import nullcontext

from slurm_launch.cli.arguments import parse
from slurm_launch.cli.attach import TraceOptions
from slurm_launch.client.display.console import Console
from slurm_launch.client.display.github import commands_stopped
from slurm_launch.client.display.terminal import read_stacks
from slurm_launch.client.display.workflow_commands import inert_json
from slurm_launch.client.follow.inspection import status_of
from slurm_launch.client.interrupts import Interrupts
from slurm_launch.client.request.earlier import run_named
from slurm_launch.client.session import show_slurm_commands
from slurm_launch.client.ssh.remote_run import RemoteRun, remote_of
from slurm_launch.core.options import switch
from slurm_launch.core.outcome import Outcome
from slurm_launch.report.text import counts_text


class StatusOptions(TraceOptions):
    """The options of `status`."""

    json = switch("print one JSON object")


def status(words: Sequence[str]) -> Outcome:
    flags, paths = parse("status", words, [StatusOptions])
    options, run, console = StatusOptions(flags), run_named(paths), Console()
    show_slurm_commands(options.verbose)
    if remote := remote_of(run):
        with nullcontext() if options.json else commands_stopped(console):
            passed_on = (f"--{key}" for key, raw in flags.items() if raw)
            return RemoteRun(run, remote, console, Interrupts()).outcome_of("status", *passed_on)
    found = status_of(run)
    if options.json:
        console.line(inert_json(found))
        return Outcome.PASSED
    shown = {**found, "counts": counts_text(found["counts"]), "attempts": len(found["attempts"])}
    for key in ("state", "reason", "expected_start", "job_id", "attempts", "running", "counts", "outcome", "cause"):
        if shown.get(key):
            console.line(f"{key.replace('_', ' ')}: {shown[key]}")
    return Outcome.PASSED


def stacks(words: Sequence[str]) -> Outcome:
    run, console = run_named(parse("stacks", words, [TraceOptions])[1]), Console()
    if remote := remote_of(run):
        with commands_stopped(console):
            return RemoteRun(run, remote, console, Interrupts()).outcome_of("stacks")
    console.line(read_stacks(run))
    return Outcome.PASSED
