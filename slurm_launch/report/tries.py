"""tests.jsonl: a row for each try of a test."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from slurm_launch.core.codec import to_json
from slurm_launch.core.outcome import Status
from slurm_launch.report.utilisation import worlds_of
from slurm_launch.results.ledger import AttemptState, Ledger
from slurm_launch.rundir.events import Blame

Row = dict[str, Any]
# The status of a try that says nothing of its test: the cluster, another test, a cancel or the time limit ended it.
INTERRUPTED = "interrupted"


def _tries(start: AttemptState, judged_role: str) -> Iterator[tuple[str, str, float, str, Row]]:
    """Each one's test, status, seconds and step, and the keys that only some rows have."""
    for ended in start.tries:
        judged = ended.judged
        status = judged.status.value
        if ended.blame not in (None, Blame.TEST) or judged.cut_off:
            status = INTERRUPTED
        elif judged.status is Status.NOT_RUN:
            continue
        extra = {}
        if judged.node_id:
            extra["node_id"] = judged.node_id
        if judged.waive:
            extra["waive"] = judged.waive_kind
        yield judged.test, status, judged.duration, judged.step, extra
    if not start.open_tries:
        return
    for world in worlds_of(start, judged_role):
        for busy in world.busy:
            if not busy.ended:
                yield busy.test, INTERRUPTED, busy.end - busy.start, world.step.step, {}


def rows_of(ledger: Ledger) -> Iterator[Row]:
    """In the order in which the tries ended."""
    nowhere = {"ranks": 0, "nodes": [], "gpus": 0}
    places = {
        name: {"ranks": len(step.hosts), "nodes": sorted(set(step.hosts)), "gpus": step.gpus}
        for name, step in ledger.steps.items()
    }
    numbers: Counter[str] = Counter()
    for _, start in sorted(ledger.attempts.items()):
        for test, status, seconds, step, extra in _tries(start, ledger.info.judged_role):
            numbers[test] += 1
            result = {"id": test, "status": status, "seconds": round(seconds, 3)}
            yield {**result, **places.get(step, nowhere), "attempt": start.attempt, "try": numbers[test], **extra}


def tries_jsonl(ledgers: Iterable[Ledger]) -> bytes:
    return "".join(f"{to_json(row)}\n" for ledger in ledgers for row in rows_of(ledger)).encode()
