"""The scheduler alone, on seeded suites."""

from collections import Counter
from itertools import combinations, pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from slurm_launch.supervisor.scheduling.scheduler import Scheduler
from tests.supervisor.scheduling import Play, case


@st.composite
def plays(draw, plain=False):
    hosts = sorted(draw(st.lists(st.sampled_from("abc"), min_size=1, max_size=9)))
    cases, seconds, known = [], {}, draw(st.booleans())
    for number in range(draw(st.integers(0, 25))):
        duration = draw(st.sampled_from([0.01, 0.5, 1, 3, 20]))
        more = (
            {}
            if plain
            else {"lock": draw(st.sampled_from(["", "", "", "x", "y"])), "isolate": not draw(st.integers(0, 7))}
        )
        size, module = draw(st.integers(1, len(hosts))), draw(st.sampled_from("mno"))
        cases.append(case(number, size, module, seconds=duration if known else None, **more))
        seconds[cases[-1].id] = duration
    failing = () if plain or not cases else draw(st.sets(st.sampled_from(list(seconds)), max_size=3))
    limit = 0 if plain else draw(st.sampled_from([0, 0, 1, 2, 3]))
    return Play(hosts, limit, cases, seconds, draw(st.sampled_from([0.1, 1, 30])), failing), limit, failing


@given(plays())
@settings(max_examples=400)
def test_it_always_ends_runs_each_test_once_and_never_overbooks(drawn):
    play, limit, failing = drawn
    assert not play.sleepers and not play.scheduler.waiting
    assert Counter(test.id for test, _, _ in play.runs) == Counter([*play.seconds, *failing])
    for (test, world, start), (other, other_world, other_start) in combinations(play.runs, 2):
        if other_start < start + play.seconds[test.id] - 1e-9:
            assert not set(world.slots) & set(other_world.slots)
            assert not test.lock or test.lock != other.lock
    for _, _, moment in play.runs:
        busy = [test for test, _, start in play.runs if start <= moment < start + play.seconds[test.id] - 1e-9]
        assert len(busy) <= (limit or len(play.scheduler.hosts))
    seen = set()
    for position, (test, world, _) in enumerate(play.runs):
        assert len(world.slots) == test.ranks
        if test.isolate or test.id in seen:  # Each needs a fresh world.
            assert world not in [earlier for _, earlier, _ in play.runs[:position]]
        seen.add(test.id)


@given(plays(plain=True))
def test_a_large_test_is_never_starved_by_small_ones(drawn):
    """The largest tests get their slots before any other test that needs one of those."""
    runs = drawn[0].runs
    largest = max((test.ranks for test, _, _ in runs), default=0)
    for position, (test, world, _) in enumerate(runs):
        if test.ranks == largest:
            assert not [other for other, other_world, _ in runs[:position] if set(world.slots) & set(other_world.slots)]
            break


def play_of(hosts, limit, cases, seconds=1.0, start=1.0):
    return Play(hosts, limit, cases, {test.id: test.seconds or seconds for test in cases}, start)


def test_one_world_keeps_pytests_order_whatever_the_durations():
    cases = [case(number, 2, "mno"[number % 3], seconds=number + 1) for number in range(9)]
    assert [test for test, _, _ in play_of("ab", 1, cases).runs] == cases


def test_a_world_is_spread_over_the_nodes_that_have_room():
    assert Scheduler("aabb", 1).initial_worlds(2, 1, 0)[0].slots == (0, 2)
    assert Scheduler("aaaaab", 1).initial_worlds(5, 1, 0)[0].slots == (0, 1, 2, 3, 5)


def test_a_long_test_goes_first_when_its_duration_is_known():
    cases = [*(case(number, 1, seconds=1) for number in range(40)), case(40, 1, seconds=30)]
    assert play_of("ab", 0, cases).now < 35 + 3


def test_a_modules_tests_stay_in_one_world_where_that_costs_no_time():
    cases = [case(number, 1, module) for module in "mnop" for number in range(10)]
    worlds = {}
    for test, world, _ in play_of("ab", 0, cases).runs:
        worlds.setdefault(world, []).append(test.id[0])
    assert sum(one != other for modules in worlds.values() for one, other in pairwise(modules)) == 2


def test_no_world_is_started_for_tests_that_are_over_before_it_would_be_up():
    cases = [case(number, 1, seconds=0.01) for number in range(100)]
    assert len(play_of("a" * 64, 0, cases, start=30).worlds) == 2
