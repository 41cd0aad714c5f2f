"""The commands that take a run directory."""

from collections.abc import Sequence
from contextlib import nullcontext

from slurm_launch.cli.arguments import parse
from slurm_launch.client import session
from slurm_launch.client.display.console import Console
from slurm_launch.client.display.github import announce, commands_stopped
from slurm_launch.client.display.terminal import read_stacks
from slurm_launch.client.display.workflow_commands import inert_json
from slurm_launch.client.follow.inspection import report as write_report
from slurm_launch.client.follow.inspection import status_of
from slurm_launch.client.interrupts import Interrupts
from slurm_launch.client.request.earlier import newest_first
from slurm_launch.client.ssh.remote_run import RemoteRun, remote_of
from slurm_launch.core.options import Options, Raw, non_empty, optional, switch
from slurm_launch.core.outcome import Outcome, UsageError
from slurm_launch.core.run_options import RunOptions
from slurm_launch.report.text import counts_text, summary_text
from slurm_launch.results.ledger import Ledger
from slurm_launch.rundir.paths import DEFAULT_PARENT, RunDir


class TraceOptions(Options):
    """What every command that may ask Slurm about a run takes."""

    verbose = RunOptions.verbose


class StatusOptions(Options):
    """The options of `status`."""

    json = switch("print one JSON object")


class CancelOptions(Options):
    """The options of `cancel`."""

    quiet = switch("print nothing")


class ReportOptions(Options):
    """The options of `report`."""

    output = optional(non_empty, "DIR", "where the results go; needed to merge several runs", short="-o")


def run_named(command: str, paths: Sequence[str]) -> RunDir:
    """The run directory among a command's operands, or else the latest under .slurm-launch/."""
    if len(paths) > 1:
        raise UsageError(f"`{command}` takes one run directory")
    run = RunDir(paths[0]) if paths else next(newest_first(), None)
    if not run:
        raise UsageError(f"there is no run under {DEFAULT_PARENT}/ here; name a run directory")
    run.info()
    return run


def _one_run(name: str, words: Sequence[str], *kinds: type[Options]) -> tuple[dict[str, Raw], RunDir]:
    raw_options, paths = parse(name, words, [*kinds, TraceOptions], "[RUN_DIR]")
    session.show_slurm_commands(TraceOptions(raw_options).verbose)
    return raw_options, run_named(name, paths)


def attach(words: Sequence[str]) -> Outcome:
    return session.attach(_one_run("attach", words)[1], Console(), Interrupts())


def cancel(words: Sequence[str]) -> Outcome:
    raw_options, run = _one_run("cancel", words, CancelOptions)
    interrupts = Interrupts()
    interrupts.request()
    outcome = session.attach(run, Console(quiet=True), interrupts)
    if remote_of(run):
        raise UsageError(f"the far side did not confirm the cancel; see {run.result}")
    Console(CancelOptions(raw_options).quiet).say(f"the run is over, with outcome {outcome.label}; results: {run.path}")
    return Outcome.PASSED


def status(words: Sequence[str]) -> Outcome:
    raw_options, run = _one_run("status", words, StatusOptions)
    console, as_json = Console(), StatusOptions(raw_options).json
    if remote := remote_of(run):
        with nullcontext() if as_json else commands_stopped(console):
            return RemoteRun(run, remote, console, Interrupts()).outcome_of("status", *(["--json"] if as_json else []))
    found = status_of(run)
    if as_json:
        console.line(inert_json(found))
        return Outcome.PASSED
    shown = {**found, "counts": counts_text(found["counts"]), "attempts": len(found["attempts"])}
    for key in ("state", "reason", "expected_start", "job_id", "attempts", "running", "counts", "outcome", "cause"):
        if shown.get(key):
            console.line(f"{key.replace('_', ' ')}: {shown[key]}")
    return Outcome.PASSED


def stacks(words: Sequence[str]) -> Outcome:
    run, console = _one_run("stacks", words)[1], Console()
    if remote := remote_of(run):
        with commands_stopped(console):
            return RemoteRun(run, remote, console, Interrupts()).outcome_of("stacks")
    ledger = Ledger(run)
    ledger.read()
    console.line(read_stacks(ledger))
    return Outcome.PASSED


def report(words: Sequence[str]) -> Outcome:
    raw_options, paths = parse("report", words, [ReportOptions], "[RUN_DIR...]")
    runs = [RunDir(path) for path in paths] or [run_named("report", ())]
    output = ReportOptions(raw_options).output
    verdict = write_report(runs, RunDir(output) if output else None)
    console = Console()
    console.line(summary_text(verdict))
    announce(verdict, console)
    return verdict.outcome


def follow(words: Sequence[str]) -> Outcome:
    """The far side of --ssh. The near side writes the results, with its own paths."""
    session.follow_for_near_side(RunDir(words[0]), terminal="terminal" in words[1:])
    return Outcome.PASSED


def submit(words: Sequence[str]) -> Outcome:
    return Outcome.PASSED if session.submit_here(RunDir(words[0]), Interrupts()) else Outcome.INFRASTRUCTURE
