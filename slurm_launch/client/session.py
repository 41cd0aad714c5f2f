"""What `run`, `attach` and `cancel` do with a run directory, here or on the far side of --ssh."""

import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from slurm_launch.backends.slurm_commands import COMMAND_TIMEOUT, refuse_old_slurm, srun_version, trace_to
from slurm_launch.client.display.console import Console
from slurm_launch.client.display.github import commands_stopped
from slurm_launch.client.display.terminal import TerminalLink, has_terminal
from slurm_launch.client.follow.finish import finish
from slurm_launch.client.follow.follower import Follower
from slurm_launch.client.follow.watcher import RunDirGone, RunWatcher
from slurm_launch.client.interrupts import Interrupts
from slurm_launch.client.request.junit_paths import remove_old_junit
from slurm_launch.client.request.resolve import Request
from slurm_launch.client.ssh.relay import NearSide
from slurm_launch.client.submit.stage import stage
from slurm_launch.client.submit.submitter import Submitter
from slurm_launch.core.background import Background
from slurm_launch.core.files import is_listed
from slurm_launch.core.outcome import LaunchError, Outcome, as_launch_error
from slurm_launch.report.text import printable
from slurm_launch.results.ledger import Ledger
from slurm_launch.results.verdict import Verdict, decide
from slurm_launch.rundir.events import Concluded
from slurm_launch.rundir.paths import RunDir

if TYPE_CHECKING:
    from slurm_launch.client.ssh.remote_run import RemoteRun


def show_slurm_commands(verbose: bool) -> None:
    """On standard error, since a script may be reading the output."""

    def show(text: str) -> None:
        with suppress(OSError):
            sys.stderr.write(f"slurm-launch: {printable(text)}\n")

    trace_to(show if verbose else None)


def start(request: Request, console: Console) -> Outcome:
    run, options, interrupts = request.run, request.spec.options, Interrupts()
    show_slurm_commands(options.verbose)
    # Asked while staging, so that it costs no time. The far side of --ssh asks when it submits.
    version = None if options.local or options.ssh else Background(srun_version)
    try:
        stage(request)
        remove_old_junit(request.info.junit_paths)
        if version and version.wait(COMMAND_TIMEOUT):
            refuse_old_slurm(version.result())
        if options.ssh:
            from slurm_launch.client.ssh.remote_run import upload

            upload(run, console, interrupts)
    except (LaunchError, OSError) as error:
        if not is_listed(run.info_file) or run.info().id != request.info.id:
            raise
        return _give_up(run, error, console)
    if options.detach:
        return _detach(run, console, interrupts)
    return attach(run, console, interrupts, started=True)


def run_quietly(request: Request) -> Verdict:
    """For a command that makes its own report of the run."""
    start(request, Console(quiet=True))
    ledger = Ledger(request.run)
    ledger.read()
    return decide(ledger)


def _far_side(run: RunDir, console: Console, interrupts: Interrupts) -> "RemoteRun | None":
    if not is_listed(run.remote_file):
        return None
    from slurm_launch.client.ssh.remote_run import RemoteRun, remote_of

    remote = remote_of(run)
    return RemoteRun(run, remote, console, interrupts) if remote else None


def submit_here(run: RunDir, interrupts: Interrupts) -> bool:
    watcher = RunWatcher(run, Console(quiet=True), interrupts)
    show_slurm_commands(watcher.options.verbose)
    return bool(Submitter(watcher).ensure_submitted(run.attempt(1)))


def follow_for_near_side(run: RunDir, terminal: bool) -> None:
    """The far side of --ssh. It may outlive the near side, so it renews a lease only when that has sent a byte."""
    console, interrupts, near_side = Console(), Interrupts(), NearSide()
    watcher = RunWatcher(run, console, interrupts, near_side.has_called)
    if terminal:
        watcher.terminal = TerminalLink(console, near_side.keyboard, near_side.announce)
    show_slurm_commands(watcher.options.verbose)
    with console.never_waiting(lambda: interrupts.since):
        Follower(watcher).follow()


def _detach(run: RunDir, console: Console, interrupts: Interrupts) -> Outcome:
    """The only line on success is the run directory, for a script to read."""
    far = _far_side(run, console, interrupts)
    submitted = far.outcome_of("_submit") is Outcome.PASSED if far else submit_here(run, interrupts)
    if not submitted or interrupts.since:
        return attach(run, console, interrupts, started=True)
    console.line(str(run.path))
    return Outcome.PASSED


def attach(run: RunDir, console: Console, interrupts: Interrupts, started: bool = False) -> Outcome:
    if far := _far_side(run, console, interrupts):
        return _attach_remote(run, far, console)
    watcher = RunWatcher(run, console, interrupts)
    if not console.quiet and has_terminal():
        watcher.terminal = TerminalLink(console)
    follower = Follower(watcher, started)
    with console.never_waiting(lambda: interrupts.since):
        try:
            with commands_stopped(console):
                follower.follow()
        except RunDirGone:
            raise
        except (LaunchError, OSError) as error:
            if not follower.owns_job:
                raise
            return _give_up(run, error, console)
        return finish(watcher.ledger, console)


def _attach_remote(run: RunDir, far: "RemoteRun", console: Console) -> Outcome:
    try:
        with commands_stopped(console):
            ledger = far.follow()
    except LaunchError as error:
        # The job may live on, so nothing is recorded as final: a later `attach` can still pick it up.
        return _give_up(run, LaunchError(error.outcome, f"{error}. `slurm-launch attach` picks the run up"), console)
    outcome = finish(ledger, console)
    far.clean_up()
    return outcome


def _give_up(run: RunDir, caught: LaunchError | OSError, console: Console) -> Outcome:
    """A run that has a directory ends with results, as far as the disk allows."""
    error = as_launch_error(caught)
    ledger = Ledger(run)
    with suppress(LaunchError, OSError):
        ledger.read()
    start = ledger.last or ledger.open_attempt(1, 0)
    start.conclusion, start.ended = Concluded(error.outcome, str(error), fault=error.fault), True
    try:
        if not is_listed(run.remote_file):
            run.attempt(start.attempt).path.mkdir(parents=True, exist_ok=True)
            run.attempt(start.attempt).end(start.conclusion)
        return finish(ledger, console)
    except OSError:
        raise error from None
