"""Arguments in, exit code out. Only the command that was asked for is imported."""

import os
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

from slurm_launch import __version__
from slurm_launch.core.outcome import LaunchError, Outcome, UsageError, as_launch_error

# Each command's module and function. Those with an underscore are how the programs start each other.
_COMMANDS = {
    "run": "run.run",
    "rerun": "run.rerun",
    "script": "run.script",
    "shard": "run.shard",
    "exec": "entry.execute",
    "attach": "runs.attach",
    "status": "runs.status",
    "stacks": "runs.stacks",
    "cancel": "runs.cancel",
    "report": "runs.report",
    "history": "history.history",
    "doctor": "upkeep.doctor",
    "clean": "upkeep.clean",
    "_follow": "runs.follow",
    "_submit": "runs.submit",
    "_supervise": "internal.supervise",
    "_agent": "internal.agent",
    "_rank": "internal.rank",
    "_wrapper": "internal.wrapper",
    "_probe": "internal.probe",
}
_USAGE = """usage: slurm-launch COMMAND [OPTIONS]

  run    [OPTIONS] -- COMMAND...   submit, follow, report
  rerun  [RUN_DIR] [OPTIONS]       a new run of what failed or did not run
  exec   [OPTIONS] -- COMMAND...   the per-rank entrypoint, under srun
  script [OPTIONS] -- COMMAND...   stage a run and print its sbatch script; submit nothing
  shard  [OPTIONS] -- COMMAND...   print the tests that a run would select; submit nothing
  attach [RUN_DIR]                 follow a run to its end, retries included
  status [RUN_DIR]                 say how far a run is
  stacks [RUN_DIR]                 where every rank is now
  cancel [RUN_DIR]                 end a run and write its results
  report [RUN_DIR...]              write the results again, or merge those of shards
  history [DIR...]                 flaky, broken and slower tests, bad nodes and hours, over many runs
  doctor [OPTIONS]                 check the cluster with a small job
  clean  [OPTIONS]                 remove old runs and cached installs

RUN_DIR defaults to the latest run under .slurm-launch/.
`slurm-launch COMMAND --help` lists a command's options."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit code. Call it from the main thread."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        return _dispatch(sys.argv[1:] if argv is None else argv, _COMMANDS)
    finally:
        for number, handler in handlers.items():
            if handler is not None and signal.getsignal(number) is not handler:
                signal.signal(number, handler)


def program() -> NoReturn:
    """`main` for a process that is ours alone, and so may skip work that every rank would pay for."""
    _fill_closed_streams()
    leave(_dispatch(sys.argv[1:], _COMMANDS))


def _fill_closed_streams() -> None:
    """Open /dev/null on each closed standard stream, so that no later file gets descriptor 0, 1 or 2."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, os.O_RDWR)  # The lowest that is free, which is this stream's.
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, mode))


def leave(code: int) -> NoReturn:
    """Exit with no teardown of the interpreter."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError):
            stream.flush()
    os._exit(code)


def _dispatch(argv: Sequence[str], commands: Mapping[str, str]) -> int:
    name, *words = argv or [""]
    try:
        if name in ("-h", "--help", "--version"):
            print(f"slurm-launch {__version__}" if name == "--version" else _USAGE)
            return 0
        if name not in commands:
            raise UsageError(f"{f'unknown command {name!r}' if name else 'no command'}\n{_USAGE}")
        module, function = commands[name].split(".")
        outcome: Outcome = getattr(__import__(f"{__name__}.{module}", fromlist=[function]), function)(words)
        return outcome.value
    except (LaunchError, OSError) as caught:
        return _fail(as_launch_error(caught), name)
    except KeyboardInterrupt:
        return Outcome.CANCELLED.value
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        return _fail(LaunchError(Outcome.INTERNAL_ERROR, "internal error; please report the traceback above"), name)


def _fail(error: LaunchError, command: str) -> int:
    from slurm_launch.client.display.workflow_commands import inert
    from slurm_launch.core.logged_error import log_line

    # The output of an internal command goes to a log, which the supervisor or the client reads.
    internal = _COMMANDS.get(command, "").startswith("internal.")
    with suppress(OSError):  # That log may be on a full disk.
        sys.stderr.write(inert(log_line(error) if internal else f"slurm-launch: {error}") + "\n")
    return error.outcome.value
