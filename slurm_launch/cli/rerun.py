"""`rerun`."""

import os
from collections.abc import Sequence
from contextlib import chdir

from slurm_launch.cli.arguments import parse
from slurm_launch.client.display.console import Console
from slurm_launch.client.follow.inspection import finished
from slurm_launch.client.request.config import rebased
from slurm_launch.client.request.config_file import find_config
from slurm_launch.client.request.earlier import run_named
from slurm_launch.client.request.rerun import rerun_request, rerun_request_for_download, unfinished_tests
from slurm_launch.client.session import start
from slurm_launch.core.names import plural
from slurm_launch.core.outcome import Outcome
from slurm_launch.core.run_options import ConfigOptions, RunOptions

_KINDS = (RunOptions, ConfigOptions)


def rerun(words: Sequence[str]) -> Outcome:
    listed = (RunOptions.only, RunOptions.test_timeout, RunOptions.env, RunOptions.local, RunOptions.run_dir)
    flags, paths = parse("rerun", words, _KINDS, listed)
    earlier, console = run_named(paths), Console()
    verdict = finished(earlier)
    info = verdict.ledgers[0].info
    if "only" not in flags:
        if verdict.outcome is Outcome.PASSED:
            console.say(f"the run in {earlier.path} passed, so there is nothing to run again")
            return Outcome.PASSED
        if tests := unfinished_tests(verdict):
            flags["only"] = tests
    # The run's paths and test ids start there. For a run from another machine, this project stands in.
    directory = os.path.realpath(info.directory if os.path.isdir(info.directory) else find_config().directory)
    flags = rebased(flags, os.path.relpath(".", directory))
    with chdir(directory):
        if os.access(earlier.spec_file, os.R_OK):
            request = rerun_request(info, earlier.spec(), flags)
        else:
            request = rerun_request_for_download(info, parse("rerun", info.rerun, _KINDS)[0], flags)
        if not request.spec.options.detach:
            only = request.spec.selection.only
            console.say(
                f"running {plural(len(only), 'test') if only else 'all'} of {earlier.path} again, in {directory}"
            )
        return start(request, console)
