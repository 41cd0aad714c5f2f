"""`doctor` and `clean`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from slurm_launch.cli.arguments import parse
from slurm_launch.client.clean import Cleaner
from slurm_launch.client.display.console import Console
from slurm_launch.client.doctor import job_checks, slurm_checks
from slurm_launch.client.request.config import Config
from slurm_launch.client.request.resolve import Request, configure, own_job
from slurm_launch.client.session import run_quietly
from slurm_launch.core.clock import parse_duration
from slurm_launch.core.files import tail
from slurm_launch.core.options import Option, Options, Raw, Trait, switch
from slurm_launch.core.outcome import LaunchError, Outcome, UsageError
from slurm_launch.core.run_options import ConfigOptions, RunOptions
from slurm_launch.node.directory import remove_tree, user_root
from slurm_launch.rundir.paths import DEFAULT_PARENT


class CleanOptions(Options):
    """What `clean` takes besides the options of `run`."""

    older_than = Option(parse_duration, "7d", "TIME", "remove only what has been unused for this long")
    dry_run = switch("say what would be removed, and remove nothing")


def _launcher_job(config: Config, words: Sequence[str], without: Trait, changes: Mapping[str, Raw]) -> Request:
    """A job whose command is slurm-launch itself. {logs} stands for a shared directory."""
    if config.raw_options.get("ssh"):
        raise UsageError("this command has no --ssh; run it on a machine that has Slurm")
    ours = {
        "nodes": config.raw_options["nodes"],
        "ntasks-per-node": "1",
        "judge": "exit-code",
        "retries": "0",
        **changes,
    }
    request = own_job(config, ["slurm-launch", words[0]], without | Trait.NEEDS_PYTEST | Trait.JUDGED_ONLY, ours)
    run = request.run
    command = ("/bin/sh", str(run.launch_script), *(word.replace("{logs}", str(run.logs)) for word in words))
    return request._replace(spec=request.spec._replace(judged=request.spec.judged._replace(command=command)))


def doctor(words: Sequence[str]) -> Outcome:
    flags, _ = parse("doctor", words, [RunOptions, ConfigOptions])
    config = configure({"nodes": "2", **flags}, ())
    kept: dict[str, Raw] = {
        key: flags[key] for key in (RunOptions.run_dir.key, RunOptions.ntasks_per_node.key) if key in flags
    }
    request = _launcher_job(config, ["_probe", "{logs}", str(config.raw_options.get("node-dir", ""))], Trait.NONE, kept)
    console, options = Console(), request.spec.options
    checks = [] if options.local else list(slurm_checks(options.mpi))
    for check in checks:
        console.line(str(check))
    console.say(f"running a small job in {request.run.path}")
    verdict = run_quietly(request)
    for check in job_checks(verdict, options):
        checks.append(check)
        console.line(str(check))
    if verdict.outcome is Outcome.CANCELLED:
        return verdict.outcome
    return Outcome.FAILED if any(check.remedy and check.fatal for check in checks) else Outcome.PASSED


def clean(words: Sequence[str]) -> Outcome:
    flags, paths = parse("clean", words, [CleanOptions, RunOptions, ConfigOptions], "[DIRECTORY_OF_RUNS...]")
    own = CleanOptions(flags)
    console = Console()
    cleaner = Cleaner(own.older_than, own.dry_run, console.line)
    for path in paths or [DEFAULT_PARENT]:
        cleaner.clean_runs(Path(path))
    config = configure(flags, ())
    node_dir = RunOptions(config.raw_options).node_dir
    cleaner.clean_installs(Path(user_root(node_dir, os.environ)))
    if "nodes" in flags:
        _clean_nodes(config, own, node_dir, console)
    return Outcome.PASSED


def _clean_nodes(config: Config, own: CleanOptions, node_dir: str | None, console: Console) -> None:
    passed_on = [f"--older-than={own.older_than}"]
    if own.dry_run:
        passed_on.append("--dry-run")
    if node_dir:
        passed_on.append(f"--node-dir={node_dir}")
    request = _launcher_job(config, ["clean", *passed_on, "{logs}"], Trait.SETUP, {"mpi": "none"})
    verdict = run_quietly(request)
    if verdict.outcome is not Outcome.PASSED:
        raise LaunchError(verdict.outcome, f"the job that was to clean the nodes failed: {verdict.cause}")
    for step in verdict.ledgers[0].steps.values():
        for rank, node in enumerate(step.hosts):
            for line in tail(request.run.rank_log(step.step, rank), 1 << 20).splitlines():
                console.line(f"{node}: {line}")
    remove_tree(str(request.run.path))
