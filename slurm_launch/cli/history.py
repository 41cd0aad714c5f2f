"""`slurm-launch history`."""

import sys
import time
from collections.abc import Sequence
from pathlib import Path

from slurm_launch.cli.arguments import parse
from slurm_launch.client.display.console import Console
from slurm_launch.client.display.workflow_commands import inert, inert_json
from slurm_launch.core.options import Options, limit, non_empty, optional, switch
from slurm_launch.core.outcome import Outcome
from slurm_launch.history.findings import Findings, as_json, durations_file, waives_file
from slurm_launch.history.page import history_html
from slurm_launch.history.reading import read_history
from slurm_launch.history.text import summary_text
from slurm_launch.report.text import printable
from slurm_launch.rundir.paths import DEFAULT_PARENT


class HistoryOptions(Options):
    """The options of `history`."""

    json = switch("print one JSON object")
    output = optional(non_empty, "PAGE", "write a page with plots", short="-o")
    since = optional(limit, "TIME", "read only the runs that are at most this old, as in 30d")
    write_durations = optional(non_empty, "FILE", "write each test's recent duration, for --durations-path")
    write_waives = optional(non_empty, "FILE", "write an UNSTABLE line for each flaky test, for --waives")


def _warn(text: str) -> None:
    sys.stderr.write(inert(printable(f"slurm-launch: warning: {text}")) + "\n")


def history(words: Sequence[str]) -> Outcome:
    raw_options, directories = parse("history", words, [HistoryOptions], "[DIR...]")
    options = HistoryOptions(raw_options)
    since = time.time() - options.since if options.since else 0.0
    findings = Findings(read_history(directories or [DEFAULT_PARENT], since, _warn))
    Console().line(inert_json(as_json(findings)) if options.json else summary_text(findings))
    wanted = (
        (options.output, history_html),
        (options.write_durations, durations_file),
        (options.write_waives, waives_file),
    )
    for name, render in wanted:
        if name:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(render(findings), encoding="utf-8")
    return Outcome.PASSED
