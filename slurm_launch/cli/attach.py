"""`attach` and `cancel`, which see a run to its end, and their remote halves for --ssh."""

from collections.abc import Sequence

from slurm_launch.cli.arguments import parse
from slurm_launch.client import session
from slurm_launch.client.display.console import Console
from slurm_launch.client.interrupts import Interrupts
from slurm_launch.client.request.earlier import run_named
from slurm_launch.client.ssh.remote_run import remote_of
from slurm_launch.core.options import Options, switch
from slurm_launch.core.outcome import Outcome, UsageError
from slurm_launch.core.run_options import RunOptions
from slurm_launch.rundir.paths import RunDir


class TraceOptions(Options):
    """What every command that may ask Slurm about a run takes."""

    verbose = RunOptions.verbose


class CancelOptions(TraceOptions):
    """The options of `cancel`."""

    quiet = switch("print nothing")


def attach(words: Sequence[str]) -> Outcome:
    flags, paths = parse("attach", words, [TraceOptions])
    session.show_slurm_commands(TraceOptions(flags).verbose)
    return session.attach(run_named(paths), Console(), Interrupts())


def cancel(words: Sequence[str]) -> Outcome:
    flags, paths = parse("cancel", words, [CancelOptions])
    options, run, interrupts = CancelOptions(flags), run_named(paths), Interrupts()
    session.show_slurm_commands(options.verbose)
    interrupts.request()
    outcome = session.attach(run, Console(quiet=True), interrupts)
    if remote := remote_of(run):
        raise UsageError(f"{remote.host} did not confirm the cancel; see {run.result}")
    Console(options.quiet).say(f"the run is over, with outcome {outcome.label}; results: {run.path}")
    return Outcome.PASSED


def follow_for_local_client(words: Sequence[str]) -> Outcome:
    """The local client writes the results, with its own paths."""
    session.follow_for_local_client(RunDir(words[0]), terminal="terminal" in words[1:])
    return Outcome.PASSED


def submit_for_local_client(words: Sequence[str]) -> Outcome:
    return Outcome.PASSED if session.submit_here(RunDir(words[0]), Interrupts()) else Outcome.INFRASTRUCTURE
