"""The commands that make a run: `run`, `rerun`, and the dry forms `script` and `shard`."""

import os
import sys
from collections.abc import Sequence
from contextlib import chdir

from slurm_launch.backends.sbatch import batch_script
from slurm_launch.cli.arguments import parse
from slurm_launch.client.request.junit_paths import remove_old_junit
from slurm_launch.client.request.resolve import Request, configure, own_job, resolve
from slurm_launch.core.names import plural
from slurm_launch.core.options import Raw, Trait
from slurm_launch.core.outcome import Outcome, UsageError
from slurm_launch.core.run_options import ConfigOptions, RunOptions


def _request(name: str, words: Sequence[str]) -> Request:
    flags, command = parse(name, words, [RunOptions, ConfigOptions], "-- COMMAND...")
    return resolve(configure(flags, command), flags)


def _start(request: Request) -> Outcome:
    from slurm_launch.client.display.console import Console
    from slurm_launch.client.session import start

    return start(request, Console())


def run(words: Sequence[str]) -> Outcome:
    return _start(_request("run", words))


def rerun(words: Sequence[str]) -> Outcome:
    from slurm_launch.cli.runs import run_named
    from slurm_launch.client.display.console import Console
    from slurm_launch.client.follow.inspection import finished
    from slurm_launch.client.request.rerun import rerun_request

    flags, paths = parse("rerun", words, [RunOptions, ConfigOptions], "[RUN_DIR]")
    earlier, console = run_named("rerun", paths), Console()
    verdict = finished(earlier)
    if verdict.outcome is Outcome.PASSED:
        console.say(f"the run in {earlier.path} passed, so there is nothing to run again")
        return Outcome.PASSED
    if "run-dir" in flags:
        flags["run-dir"] = os.path.abspath(str(flags["run-dir"]))
    # The run's paths and test ids start there. A run from another machine has only this directory to go by.
    directory = earlier.info().directory
    with chdir(directory if os.path.isdir(directory) else "."):
        request = rerun_request(verdict, flags)
        if not request.spec.options.detach:
            tests = request.spec.selection.only
            what = plural(len(tests), "test") if tests else "all"
            console.say(f"running {what} of {earlier.path} again, in {os.getcwd()}")
        return _start(request)


def script(words: Sequence[str]) -> Outcome:
    from slurm_launch.client.submit.stage import stage
    from slurm_launch.client.submit.submitter import save_environment

    request = _request("script", words)
    if not request.info.is_batch_job or request.spec.options.ssh:
        raise UsageError(
            "`script` prints a script for sbatch on this machine; leave out --local, --in-allocation, --jobid and --ssh"
        )
    stage(request)
    remove_old_junit(request.info.junit_paths)
    save_environment(request.run, request.info)
    sys.stdout.buffer.write(os.fsencode(batch_script(request.info, request.spec.options, request.run.attempt(1))))
    return Outcome.PASSED


def shard(words: Sequence[str]) -> Outcome:
    import tempfile

    from slurm_launch.client.display.console import Console
    from slurm_launch.client.session import run_quietly
    from slurm_launch.report.text import summary_text

    flags, command = parse("shard", words, [RunOptions, ConfigOptions], "-- COMMAND...")
    config = configure(flags, command)
    judged = resolve(config, flags).spec.judged
    env = {**os.environ, **dict(judged.options.env)}
    collect = f"{env.get('PYTEST_ADDOPTS', '')} --collect-only"
    with tempfile.TemporaryDirectory(prefix="slurm-launch-") as scratch:
        # A real local run, so that `shard` and `run` select by the same code.
        here: dict[str, Raw] = {"local": True, "nodes": "1", "mpi": "none", "judge": "pytest", "run-dir": scratch}
        here["env"] = [f"PYTEST_ADDOPTS={collect}"]
        verdict = run_quietly(own_job(config, judged.command, Trait.SBATCH | Trait.CLUSTER, here))
        if verdict.outcome is not Outcome.PASSED:
            sys.stderr.write(summary_text(verdict) + "\n")
        for test in verdict.ledgers[0].listed:
            Console().line(test)
        return verdict.outcome
