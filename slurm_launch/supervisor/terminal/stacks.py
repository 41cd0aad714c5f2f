"""Answer `slurm-launch stacks`."""

import asyncio
from collections.abc import Iterable

from slurm_launch.core import protocol
from slurm_launch.report.text import findings_text
from slurm_launch.supervisor.attempt import Attempt
from slurm_launch.supervisor.diagnosis.stacks import Stacks
from slurm_launch.supervisor.steps.port import Peer
from slurm_launch.supervisor.steps.step import Step


async def send_stacks(attempt: Attempt, steps: Iterable[Step], peer: Peer) -> None:
    users = [step for step in steps if step.hosts and not step.is_internal]
    for parts in await asyncio.gather(*(_describe(attempt, step) for step in users)):
        for part in parts:
            peer.send(protocol.TerminalOutput(f"{part}\n\n").line())
    if not users:
        peer.send(protocol.TerminalOutput("no rank is running just now\n").line())
    peer.send(protocol.End().line())
    peer.close()


async def _describe(attempt: Attempt, step: Step) -> list[str]:
    test = attempt.ledger.last.running.get(step.name) if attempt.ledger.last else None
    evidence = await step.evidence(thorough=True)
    stacks = Stacks(range(len(step.hosts)), evidence.snapshots, evidence.codes, step.hosts)
    heading = f"step {step.name}, in {test}" if test else f"step {step.name}"
    summary = "; ".join(filter(None, (heading, stacks.odd_one(), stacks.native_calls())))
    return [f"=== {summary} ===", *(findings_text([finding]) for finding in stacks.findings())]
