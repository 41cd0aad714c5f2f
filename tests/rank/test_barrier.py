"""The barrier's protocol, on a fake clock and a store whose writes take time to show."""

import heapq
from dataclasses import dataclass

from hypothesis import given
from hypothesis import strategies as st

from slurm_launch.core.outcome import InstallError, LaunchError
from slurm_launch.node.identity import Identity, identify, job_key
from slurm_launch.rank.barrier import Barrier

TIMEOUT = 3.0


@dataclass
class Fate:
    arrives: float = 0.0
    dies: float = float("inf")
    fails: bool = False
    lag: float = 0.0  # How late this rank sees the others' files.


class World:
    def __init__(self):
        self.now = 0.0
        self.markers = {}
        self.once = {}
        self.said = []


class Store:
    def __init__(self, world, rank, lag):
        self.world, self.rank, self.lag = world, rank, lag

    def _visible(self, at, writer):
        return writer == self.rank or at + self.lag <= self.world.now

    def _write_once(self, name, value):
        return self.world.once.setdefault(name, (self.world.now, self.rank, value))[1] == self.rank

    def mark(self, marker):
        fresh = marker not in self.world.markers
        self.world.markers.setdefault(marker, self.world.now)
        return fresh

    def markers(self):
        return [marker for marker, at in self.world.markers.items() if self._visible(at, marker.rank)]

    def claim_lead(self):
        return self._write_once("watcher", None)

    def propose(self, decision):
        return self._write_once("decision", decision)

    def decision(self):
        at, writer, decision = self.world.once.get("decision", (0, self.rank, None))
        return decision if self._visible(at, writer) else None


def simulate(fates, timeout=TIMEOUT, allowance=0.0):
    """Each rank's end, as its code and time, or None if it died first."""
    world, hosts = World(), [f"n{rank // 2}" for rank in range(len(fates))]

    def life(rank, fate):
        barrier = Barrier(Store(world, rank, fate.lag), Identity(rank, 0, hosts[rank], hosts), lambda: world.now)
        barrier.mark("installing")
        yield fate.arrives
        if fate.fails:
            barrier.abort(InstallError("failed"))
            raise InstallError("failed")
        yield from barrier.wait(timeout, allowance, lambda text: world.said.append(rank))

    ends = [None] * len(fates)
    queue = [(0.0, rank, life(rank, fate)) for rank, fate in enumerate(fates)]
    while queue:
        world.now, rank, steps = heapq.heappop(queue)
        assert world.now < timeout + allowance + 1000, "a rank waits for ever"
        if world.now < fates[rank].dies:
            try:
                heapq.heappush(queue, (world.now + next(steps), rank, steps))
            except StopIteration:
                ends[rank] = (0, world.now)
            except LaunchError as error:
                ends[rank] = (error.outcome.value, world.now)
    return ends, world


moments = st.floats(0, 2 * TIMEOUT) | st.floats(TIMEOUT - 0.1, TIMEOUT + 0.1) | st.just(0.0)
never = st.just(float("inf"))
rarely = st.sampled_from([False] * 7 + [True])
any_fate = st.builds(Fate, moments, never | never | moments, rarely, st.just(0.0) | st.floats(0, TIMEOUT))


@given(st.lists(any_fate, min_size=2, max_size=6))
def test_no_rank_goes_while_another_aborts(fates):
    ends, world = simulate(fates)
    went = {end[0] == 0 for end in ends if end}
    assert len(went) <= 1
    if True in went:
        assert {marker.rank for marker in world.markers if marker.phase == "ready"} == set(range(len(fates)))


@given(st.lists(st.builds(Fate, st.floats(0, 2), lag=st.floats(0, 0.5)), min_size=2, max_size=6))
def test_ranks_that_all_arrive_in_time_all_go(fates):
    assert {end[0] for end in simulate(fates)[0]} == {0}


def test_release_follows_the_last_arrival_closely_after_a_short_wait_and_a_long_one():
    for wait, bound in ((0.3, 0.25), (10, 0.25), (3000, 2)):
        ends, world = simulate([Fate(), Fate(0.1), Fate(wait)], timeout=3600)
        assert max(at for _, at in ends) - wait < bound
        assert set(world.said) == ({0} if wait > 5 else set())


def test_a_rank_known_to_be_installing_is_bounded_by_the_install_instead():
    assert {end[0] for end in simulate([Fate(), Fate(10)], allowance=20)[0]} == {0}
    assert {end[0] for end in simulate([Fate(), Fate(30)], allowance=20)[0]} == {11}


def test_a_batch_script_is_no_step_and_a_step_is_not_its_job():
    job = {"SLURM_JOB_ID": "5", "SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURMD_NODENAME": "a08"}
    assert identify(job).size == 1
    step = {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "5"}
    step |= {"SLURM_STEP_NODELIST": "a[08-09],b", "SLURM_STEP_TASKS_PER_NODE": "2(x2),1"}
    assert identify(job | step).hosts == ["a08", "a08", "a09", "a09", "b"]
    assert len({job_key(job), job_key(job | {"SLURM_RESTART_COUNT": "1"}), job_key(job | {"SLURM_JOB_ID": "6"})}) == 3
