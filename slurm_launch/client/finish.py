"""The last things that a client does for a run: results, summary, sweep."""

from slurm_launch.client.console import Console
from slurm_launch.core.files import is_listed
from slurm_launch.core.outcome import Outcome
from slurm_launch.report.ledger import Ledger
from slurm_launch.report.text import summary_text
from slurm_launch.report.verdict import decide


def finish(ledger: Ledger, console: Console) -> Outcome:
    run, start = ledger.run, ledger.last
    verdict = decide(ledger)
    reported = start and start.closed and start.closed.reported and not start.ended and is_listed(run.result)
    if not reported:
        from slurm_launch.report.publish import publish

        try:
            for warning in publish(verdict, run):
                console.say(f"warning: {warning}")
        except OSError:
            if verdict.outcome is not Outcome.PASSED:
                console.line(summary_text(verdict))
            raise
    console.line(summary_text(verdict))
    console.say(f"results: {run.path}")
    for warning in run.sweep():
        console.say(f"warning: {warning}")
    return verdict.outcome
