"""`run`, and its two dry forms, `script` and `shard`."""

import os
import shlex
import sys
from collections.abc import Sequence

from slurm_launch.backends.sbatch import batch_script
from slurm_launch.cli.arguments import parse
from slurm_launch.cli.standby import supervisor_on_standby
from slurm_launch.client.config import overlay
from slurm_launch.client.console import Console
from slurm_launch.client.request import Request, configure, reduced, resolve
from slurm_launch.client.session import run_quietly, start
from slurm_launch.client.stage import stage
from slurm_launch.core.outcome import Outcome, UsageError
from slurm_launch.core.run_options import ConfigOptions, RunOptions
from slurm_launch.report.text import summary_text


def _request(name: str, words: Sequence[str]) -> Request:
    flags, command = parse(name, words, [RunOptions, ConfigOptions], "-- COMMAND...")
    return resolve(configure(flags, command), flags)


def run(words: Sequence[str]) -> Outcome:
    return start(_request("run", words), Console())


def run_forking(words: Sequence[str]) -> Outcome:
    request = _request("run", words)
    options = request.spec.options
    if request.info.backend == "slurm" or options.ssh or options.python:
        return start(request, Console())
    with supervisor_on_standby(request.run.attempt(1)) as staged:
        return start(request, Console(), staged)


def script(words: Sequence[str]) -> Outcome:
    request = _request("script", words)
    if request.info.backend != "slurm" or request.spec.options.ssh:
        raise UsageError(
            "`script` prints a script for sbatch on this machine; leave out --local, --in-allocation and --ssh"
        )
    stage(request)
    sys.stdout.buffer.write(os.fsencode(batch_script(request.info, request.spec.options, request.run.attempt(1))))
    return Outcome.PASSED


def shard(words: Sequence[str]) -> Outcome:
    import tempfile

    flags, command = parse("shard", words, [RunOptions, ConfigOptions], "-- COMMAND...")
    config = configure(flags, command)
    whole = resolve(config, flags).info
    elsewhere = ("ssh", "in-allocation", "container-image", "container-mounts", "prepare", "time")
    with tempfile.TemporaryDirectory(prefix="slurm-launch-") as scratch:
        # A run like any other, so that the one plan selects here too.
        here = reduced(
            config, whole.command, elsewhere, local=True, nodes="1", mpi="none", judge="pytest", run_dir=scratch
        )
        collect = shlex.join([*shlex.split(os.environ.get("PYTEST_ADDOPTS", "")), "--collect-only"])
        verdict = run_quietly(
            resolve(here._replace(given=overlay(here.given, {"env": [f"PYTEST_ADDOPTS={collect}"]})), flags)
        )
        if verdict.outcome is not Outcome.PASSED:
            sys.stderr.write(summary_text(verdict) + "\n")
        for test in verdict.ledgers[0].listed:
            Console().line(test)
        return verdict.outcome
