"""Act on how one world's tests end: ask who is to blame, record the result, and have tests run again."""

import shutil
from functools import partial
from typing import NamedTuple

from slurm_launch.core.outcome import Outcome
from slurm_launch.rundir.events import Blame, Concluded, Finding, Judged
from slurm_launch.supervisor.attempt import Attempt, EndAttempt
from slurm_launch.supervisor.cluster.evidence import evidence_of, examine
from slurm_launch.supervisor.cluster.watcher import ClusterWatcher
from slurm_launch.supervisor.diagnosis.blame import BlameDecision, ClusterState, FailedTry, blame
from slurm_launch.supervisor.diagnosis.diagnosis import Diagnosis
from slurm_launch.supervisor.diagnosis.incident import KILLED_CODES, Cause, Incident, Stage
from slurm_launch.supervisor.scheduling.scheduler import ScheduledWorld
from slurm_launch.supervisor.services.services import Services
from slurm_launch.supervisor.steps.step import Step
from slurm_launch.supervisor.suite.collection import Collection
from slurm_launch.supervisor.suite.lockstep import Lockstep
from slurm_launch.supervisor.suite.test_run import TestRun
from slurm_launch.supervisor.tasks import in_thread
from slurm_launch.supervisor.worlds.dispatcher import Dispatcher


class Whereabouts(NamedTuple):
    """Where a world was when the attempt ended early."""

    stage: Stage
    test: str = ""
    stacks: tuple[Finding, ...] = ()


class Judge:
    """Turns the failures of one world into results, as `blame` decides."""

    def __init__(
        self,
        attempt: Attempt,
        dispatcher: Dispatcher,
        watcher: ClusterWatcher,
        services: Services,
        scheduled: ScheduledWorld,
        step: Step,
        lockstep: Lockstep,
    ) -> None:
        self.suspect = ""  # Why the world's ranks may have left a test by different paths.
        self.last_test = ""
        self.has_ended_attempt = False  # For a fault of this world's own.
        self._attempt = attempt
        self._dispatcher = dispatcher
        self._results = dispatcher.results
        self._watcher = watcher
        self._services = services
        self._scheduled = scheduled
        self._step = step
        self._lockstep = lockstep
        self._ranks_with_failures: set[int] = set()  # Their pytest will exit 1.
        self._since = attempt.clock.now()  # The end of the last test.

    async def finish_try(self, position: int) -> bool:
        """Judge a try that every rank has finished. Returns whether the world can take more tests."""
        test = self._lockstep.tests[position]
        verdict, again = test.verdict(self._step.name), False
        failed = verdict.status.red
        if failed:
            cluster = await self._watcher.inspect(bool(self._step.signalled), test.began)
            again = await self._record_failure(test, verdict, cluster)
        else:
            self._results.add_verdict(test.case, verdict)
        del self._lockstep.tests[position]
        self._since, self.last_test = self._attempt.clock.now(), test.case.id
        self._dispatcher.test_ended(self._scheduled, test.case, self._since - test.began)
        if test.shared_tmp and not failed:
            await in_thread(partial(shutil.rmtree, self._attempt.run.shared_tmp / test.shared_tmp, ignore_errors=True))
        self.suspect = self.suspect or test.suspicion
        if again or test.needs_fresh_world:
            why = "is to run again in a fresh world" if again else "raised on some ranks only, or by different stacks"
            self._attempt.debug(f"{self._step.name}: restarting, because {test.case.id} {why}")
            return False
        return not (self._lockstep.tests and self._results.maxfail_reached)

    async def _assign_blame(self, cluster: ClusterState, failed: FailedTry, what: str) -> BlameDecision:
        decision = blame(cluster, failed)
        self._attempt.debug(f"{self._step.name}: {what}: the blame is the {decision.blame.value}'s; {failed}")
        if decision.ending:
            raise EndAttempt(decision.ending)
        await self._services.end_attempt_if_any_ended()  # A service that has died is the better explanation.
        return decision

    def _failed_try(self, test: TestRun, external_kill: str = "") -> FailedTry:
        return FailedTry(external_kill, self.suspect, test.independent, self._results.cluster_retries(test.case))

    async def _record_failure(
        self, test: TestRun, verdict: Judged, cluster: ClusterState, external_kill: str = ""
    ) -> bool:
        """Returns whether the test is to run again."""
        case = test.case
        decision = await self._assign_blame(cluster, self._failed_try(test, external_kill), f"{case.id} failed")
        if test.shared_tmp:
            kept = Finding("its shared_tmp_path is kept", str(self._attempt.run.shared_tmp / test.shared_tmp))
            verdict = verdict._replace(findings=(*verdict.findings, kept))
        if not case.waive:
            self._ranks_with_failures.update(rank for rank, status in test.statuses().items() if status.red)
        again = self._results.add_failure(case, verdict, decision.blame, decision.reason, test.forbids_rerun)
        if again:
            self._dispatcher.put_back(case, fresh=True)
        return again

    async def is_cluster_to_blame_for_collection(self) -> bool:
        """Call this after errors in collection. If the cluster's fault lasts, it ends the attempt."""
        cluster = await self._watcher.inspect(bool(self._step.signalled), self._since)
        return await self._is_excused(cluster, "", "failed to collect")

    async def _is_excused(self, cluster: ClusterState, external_kill: str, what: str) -> bool:
        """Whether the cluster is to blame for a failure outside any test, so that a new world may try again."""
        excused_at = self._results.worlds_excused_at
        earlier = sum(moment <= self._since for moment in excused_at)
        decision = await self._assign_blame(cluster, FailedTry(external_kill, cluster_retries=earlier), f"it {what}")
        if decision.blame is not Blame.CLUSTER:
            return False
        if len(excused_at) == earlier:  # One fault counts once, however many worlds it has hit.
            excused_at.append(self._attempt.clock.now())
        self._attempt.warn(f"step {self._step.name} {what}: {decision.reason}")
        return True

    def record_collection_errors(self, collection: Collection) -> None:
        for verdict in collection.error_verdicts(self._step.name):
            self._results.add_collection_error(verdict)
            self._ranks_with_failures.update(range(self._step.command_ranks))

    def is_explained(self, rank: int, code: int) -> bool:
        """Whether an exit status says no more than the verdicts do. A script may turn pytest's 1 into another."""
        if rank >= self._step.command_ranks:
            return code in (0, *KILLED_CODES)  # MPI ends the workers of a leader that has gone.
        expected = self._results.maxfail_reached or rank in self._ranks_with_failures
        return code == 0 or (expected and self._results.red and 0 < code < 128)

    async def handle_incident(self, incident: Incident) -> None:
        """Find out why the world cannot go on, and record that against a test or against the run."""
        attempt, test = self._attempt, incident.test
        attempt.debug(f"{self._step.name}: ending, after {incident.cause.name} {incident.stage.value}")
        diagnosis, cluster = await examine(attempt, self._watcher, self._step, incident, self._since)
        if test and incident.cause is not Cause.INTERRUPTED:
            await self._handle_incident_in(test, diagnosis, cluster)
        elif not await self._is_excused(cluster, diagnosis.evidence.external_kill, f"was ended {incident.stage.value}"):
            self._handle_incident_outside_tests(diagnosis)

    async def _handle_incident_in(self, test: TestRun, diagnosis: Diagnosis, cluster: ClusterState) -> None:
        # With --no-lockstep, the ranks that are behind may be in an earlier test that another rank has failed.
        for position, other in list(self._lockstep.tests.items()):
            if other is test:
                verdict = diagnosis.verdict(test, self._step.name)
            elif other.failed:
                verdict = other.verdict(self._step.name)
            else:
                continue
            await self._record_failure(other, verdict, cluster, diagnosis.evidence.external_kill)
            del self._lockstep.tests[position]
            self._dispatcher.test_ended(self._scheduled, other.case)
            self.suspect = self.suspect or other.suspicion
            if other is test:
                return

    def _handle_incident_outside_tests(self, diagnosis: Diagnosis) -> None:
        incident = diagnosis.incident
        between_tests = incident.stage is Stage.BETWEEN_TESTS and bool(self.last_test)
        if incident.cause is Cause.INTERRUPTED or not (between_tests or incident.stage is Stage.FINISHING):
            # A new world would fail in the same way.
            self._keep_failures()
            self.has_ended_attempt = True
            raise EndAttempt(Concluded(diagnosis.outcome, diagnosis.summary(), diagnosis.findings()))
        last = f" (its last test was {self.last_test})" if between_tests else ""
        self._results.add_problem(diagnosis.summary() + last, diagnosis.findings())
        if incident.stage is Stage.FINISHING and not self.suspect:
            self._dispatcher.finished_cleanly(self._scheduled, self._lockstep.current)

    def _keep_failures(self) -> None:
        """The attempt is ending through no fault of the cluster's. Record the failures that are known already."""
        self.record_collection_errors(self._lockstep.session(self._lockstep.current).collection)
        sound_cluster = ClusterState(len(self._attempt.allocation.nodes))
        for test in self._lockstep.tests.values():
            if test.failed and blame(sound_cluster, self._failed_try(test)).blame is Blame.TEST:
                self._results.add_verdict(test.case, test.verdict(self._step.name))

    async def handle_early_end(self, conclusion: Concluded) -> Whereabouts:
        """The attempt is ending for a reason from outside this world, such as a cancel or the time limit."""
        incident = self._lockstep.describe(Cause.ATTEMPT_ENDING, self._attempt.clock.now(), text=conclusion.reason)
        test = incident.test
        whereabouts = Whereabouts(incident.stage, test.case.id if test else "")
        if conclusion.outcome is Outcome.FAILED:  # A service has ended, and the running test fails with it.
            return whereabouts
        diagnosis = Diagnosis(incident, await evidence_of(self._step, thorough=False))
        if test and conclusion.outcome is Outcome.TIME_LIMIT:
            self._results.add_verdict(test.case._replace(waive=None), diagnosis.verdict(test, self._step.name))
            return whereabouts
        self._keep_failures()
        return whereabouts._replace(stacks=diagnosis.findings())
