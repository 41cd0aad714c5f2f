"""`report`."""

from collections.abc import Sequence

from slurm_launch.cli.arguments import parse
from slurm_launch.client.display.console import Console
from slurm_launch.client.display.github import announce
from slurm_launch.client.follow.inspection import finished
from slurm_launch.client.request.earlier import run_named
from slurm_launch.core.files import is_listed
from slurm_launch.core.options import Options, non_empty, optional
from slurm_launch.core.outcome import Outcome, UsageError
from slurm_launch.report.publish import publish
from slurm_launch.report.text import summary_text
from slurm_launch.results.verdict import merge
from slurm_launch.rundir.paths import RunDir


class ReportOptions(Options):
    """The options of `report`."""

    output = optional(non_empty, "DIR", "where the results go; needed to merge several runs", short="-o")


def report(words: Sequence[str]) -> Outcome:
    flags, paths = parse("report", words, [ReportOptions])
    runs, output = [RunDir(path) for path in paths] or [run_named([])], ReportOptions(flags).output
    if len(runs) > 1 and not output:
        raise UsageError("name a directory for the merged result with --output")
    target = RunDir(output) if output else runs[0]
    if output and is_listed(target.info_file):
        raise UsageError(f"--output {target.path} is a run directory; its results would be lost")
    verdicts = [finished(run, read_only=bool(output)) for run in runs]
    verdict = merge(verdicts) if len(runs) > 1 else verdicts[0]
    target.path.mkdir(parents=True, exist_ok=True)
    publish(verdict, target, users_junit=False)
    console = Console()
    console.line(summary_text(verdict))
    announce(verdict, console)
    return verdict.outcome
