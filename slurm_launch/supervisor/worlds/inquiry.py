"""After something has gone wrong in one world: gather the evidence, and report it to the dispatcher."""

from contextlib import suppress
from typing import NamedTuple

from slurm_launch.core.outcome import Outcome, Status
from slurm_launch.rundir.events import Blame, Concluded, Finding, Judged, Problem
from slurm_launch.supervisor.attempt import Attempt, EndAttempt
from slurm_launch.supervisor.cluster.watcher import ClusterWatcher
from slurm_launch.supervisor.diagnosis.blame import BlameDecision, ClusterState, cluster_fault, errors_in
from slurm_launch.supervisor.diagnosis.diagnosis import Diagnosis
from slurm_launch.supervisor.diagnosis.incident import Cause, Incident, Stage
from slurm_launch.supervisor.scheduling.dispatcher import Aftermath, Dispatcher, TryEnd
from slurm_launch.supervisor.scheduling.slots import WorldId
from slurm_launch.supervisor.services.services import Services
from slurm_launch.supervisor.steps.step import Step
from slurm_launch.supervisor.worlds.lockstep import Lockstep
from slurm_launch.supervisor.worlds.try_reports import TryReports


class LastSeen(NamedTuple):
    """Where a world was when the attempt ended early."""

    stage: Stage
    test: str = ""
    stacks: tuple[Finding, ...] = ()


class Inquiry:
    """Ends each of a world's tries, and each of its incidents, with one report. The world calls it."""

    def __init__(
        self,
        attempt: Attempt,
        dispatcher: Dispatcher,
        watcher: ClusterWatcher,
        services: Services,
        world: WorldId,
        step: Step,
        lockstep: Lockstep,
    ) -> None:
        self.last_test = ""
        self._attempt = attempt
        self._dispatcher = dispatcher
        self._watcher = watcher
        self._services = services
        self._world = world
        self._step = step
        self._lockstep = lockstep
        self._since = attempt.clock.now()  # The end of the last test.

    async def end_try(self, test: TryReports, unjoined_collective: str) -> bool:
        """For a try that every rank has finished. Returns whether the world may go on."""
        end = self._end_of(test, test.verdict(self._step.name))
        if unjoined_collective:
            end = end._replace(aftermath=Aftermath.SPOILT)
        if unjoined_collective and not test.raised:
            failed = end.judged._replace(status=Status.FAILED, summary=unjoined_collective)
            end = end._replace(judged=test.located(failed))
        cluster = None
        if end.judged.status.red:
            cluster = await self._watcher.inspect(bool(self._step.signalled), end.began)
            await self._prefer_a_dead_service(cluster)
        return self._report(test, end, cluster)

    def _end_of(self, test: TryReports, judged: Judged) -> TryEnd:
        if test.shared_tmp and judged.status.red:
            kept = Finding("its shared_tmp_path is kept", str(self._attempt.run.shared_tmp / test.shared_tmp))
            judged = judged._replace(findings=(*judged.findings, kept))
        aftermath = Aftermath.UNEVEN if test.is_uneven else Aftermath.SOUND
        if test.spoils_world or (test.is_uneven and self._step.has_workers):
            aftermath = Aftermath.SPOILT
        began = test.timer.began or self._since
        return TryEnd(
            test.assignment, judged, began, aftermath, test.suspect, test.errors, test.independent, test.forbids_rerun
        )

    def _report(self, test: TryReports, end: TryEnd, cluster: ClusterState | None) -> bool:
        """`cluster` is the evidence for a failure."""
        decision = self._dispatcher.blame_for(self._world, end, cluster) if cluster else BlameDecision(Blame.TEST)
        if decision.ending and decision.blame is Blame.CLUSTER:
            raise EndAttempt(decision.ending)
        self._lockstep.end_try(test)
        self._since, self.last_test = self._attempt.clock.now(), test.case.id
        goes_on = self._dispatcher.on_try_ended(self._world, end, decision)
        if decision.ending:
            raise EndAttempt(decision.ending)
        return goes_on

    async def _prefer_a_dead_service(self, cluster: ClusterState) -> None:
        if not cluster_fault(cluster):
            await self._services.end_attempt_if_any_ended()

    async def is_collection_excused(self) -> bool:
        """Call this after errors in collection. If the cluster's fault lasts, it ends the attempt."""
        cluster = await self._watcher.inspect(bool(self._step.signalled), self._since)
        await self._prefer_a_dead_service(cluster)
        return self._is_excused(cluster, "", "failed to collect")

    def _is_excused(self, cluster: ClusterState, external_kill: str, what: str) -> bool:
        if reason := self._dispatcher.is_excused(self._world, cluster, external_kill, self._since):
            self._attempt.warn(f"step {self._step.name} {what}: {reason}")
        return bool(reason)

    async def handle_incident(self, incident: Incident) -> None:
        """Find out why the world cannot go on, and report that against a test or against the run."""
        self._attempt.debug(f"{self._step.name}: ending, after {incident.cause.name} {incident.stage.value}")
        since = (incident.test and incident.test.timer.began) or self._since
        diagnosis, cluster = await self._watcher.examine(self._step, incident, since)
        await self._prefer_a_dead_service(cluster)
        if incident.test and incident.cause is not Cause.INTERRUPTED:
            self._on_incident_in(incident.test, diagnosis, cluster)
        elif not self._is_excused(cluster, diagnosis.evidence.external_kill, f"was ended {incident.stage.value}"):
            self._on_incident_outside_tests(diagnosis)

    def _on_incident_in(self, test: TryReports, diagnosis: Diagnosis, cluster: ClusterState) -> None:
        evidence, judged = diagnosis.evidence, diagnosis.verdict(test, self._step.name)
        if diagnosis.incident.cause is Cause.TIMEOUT and test.case.xfail_on_timeout and not test.failed:
            judged = judged._replace(status=Status.XFAILED, summary=f"{test.case.xfail_on_timeout}; {judged.summary}")
        ends = {test: self._end_of(test, judged)}
        # With --no-lockstep, the ranks that are behind may be in an earlier test that another rank has failed.
        for other in self._lockstep.tests.values():
            if other is test:
                break
            if other.failed:
                ends[other] = self._end_of(other, other.verdict(self._step.name))
        output = "\n".join(snapshot.output for snapshot in evidence.snapshots.values())
        for each, end in ends.items():
            end = end._replace(
                aftermath=Aftermath.SPOILT,
                errors=f"{end.errors}\n{errors_in(output)}",
                external_kill=evidence.external_kill,
                killed_for_memory=evidence.out_of_memory,
            )
            self._report(each, end, cluster if end.judged.status.red else None)

    def _on_incident_outside_tests(self, diagnosis: Diagnosis) -> None:
        incident, session = diagnosis.incident, self._lockstep.current
        failure = Concluded(diagnosis.outcome, diagnosis.summary(), diagnosis.findings())
        before_any_test = incident.stage is Stage.BETWEEN_TESTS and not self.last_test
        if incident.stage in (Stage.STARTING, Stage.COLLECTING) or before_any_test:
            errors = self._lockstep.session(session).collection.error_verdicts(self._step.name)
            self._dispatcher.on_collection_errors(errors)
            self._dispatcher.on_failed_start(self._world, session, failure)
        elif incident.cause is Cause.INTERRUPTED:  # As pytest.exit() ends a session, so it ends the run.
            raise EndAttempt(failure, explained=True)
        elif incident.stage is Stage.BETWEEN_TESTS:
            self._attempt.record(
                Problem(Outcome.FAILED, f"{failure.reason} (its last test was {self.last_test})", failure.findings)
            )
        else:
            self._attempt.record(Problem(Outcome.FAILED, failure.reason, failure.findings))
            self._dispatcher.on_finished_cleanly(self._world, session)

    def keep_failures(self, cluster: ClusterState) -> None:
        """The attempt is ending. Report the failures that are known already, unless what ends it has touched them."""
        for test in [test for test in self._lockstep.tests.values() if test.failed]:
            end = self._end_of(test, test.verdict(self._step.name))
            with suppress(EndAttempt):
                self._report(test, end._replace(aftermath=Aftermath.SPOILT), cluster)

    async def last_seen(self, conclusion: Concluded) -> LastSeen:
        """The attempt is ending for a reason from outside this world, such as a cancel or the time limit."""
        incident = self._lockstep.describe(Cause.ATTEMPT_ENDING, self._attempt.clock.now(), text=conclusion.reason)
        test = incident.test
        seen = LastSeen(incident.stage, test.case.id if test else "")
        if conclusion.outcome is Outcome.FAILED:  # A service has ended, and the running test fails with it.
            return seen
        diagnosis = Diagnosis(incident, await self._step.evidence(thorough=False))
        if test and not test.failed and conclusion.outcome is Outcome.TIME_LIMIT:
            self._dispatcher.on_cut_off(self._world, test.assignment, diagnosis.verdict(test, self._step.name))
            return seen
        self.keep_failures(ClusterState(len(self._attempt.allocation.nodes)))
        return seen._replace(stacks=diagnosis.findings())
