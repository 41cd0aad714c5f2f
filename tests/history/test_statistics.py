"""What `history` concludes, from histories whose truth is known."""

import json
import math
import random

import pytest

from slurm_launch.core.testlist import parse_rules
from slurm_launch.history.findings import Findings, as_json, durations_file, waives_file
from slurm_launch.history.nodes import binomial_tail, fisher_tail
from slurm_launch.history.text import summary_text
from tests.history.simulated import Team, history_of, row

LAYOUTS = ("random", "neighbours", "drifting", "worlds")
TRIES = {
    "P": ["passed"],
    "F": ["failed"],
    "E": ["error"],
    "R": ["failed", "passed"],
    "G": ["failed", "failed"],
    "I": ["interrupted", "passed"],
    "S": ["skipped"],
    "X": ["xfailed"],
}


def conclusions(nights, **how):
    return as_json(Findings(history_of(nights, **how)))


def trends(found):
    return {test["id"]: test["trend"] for test in found["tests"]}


def one_test(letters, commits=""):
    nights = ([row("t", status) for status in TRIES[letter]] for letter in letters)
    return conclusions(nights, commits=commits)["tests"][0]


def test_the_tails_are_those_of_the_textbook():
    assert math.exp(binomial_tail(8, 10, 0.5)) == pytest.approx(56 / 1024)
    assert math.exp(binomial_tail(1, 5000, 0.3)) == pytest.approx(1)
    assert math.exp(fisher_tail(3, 4, 1, 4)) == pytest.approx(17 / 70)
    assert math.exp(fisher_tail(0, 4, 4, 4)) == pytest.approx(1)


@pytest.mark.parametrize(
    ("letters", "trend"),
    [
        ("P", "stable"),
        ("SSXX", "stable"),
        ("PIPIPI", "stable"),
        ("FFPP", "stable"),
        ("PPFFFPP", "stable"),
        ("PPFFFFPPPFFFPP", "stable"),
        ("PFPF" + "P" * 30, "stable"),
        ("R", "flaky"),
        ("FPFPFP", "flaky"),
        ("PFPFPF", "flaky"),
        ("PPPFPP", "flaky"),
        ("PFPPFPFF", "flaky"),
        ("F", "broken"),
        ("PPPGGG", "broken"),
        ("PPPESE", "broken"),
        ("PFPPFP" + "F" * 6, "broken"),
    ],
)
def test_the_trend_follows_from_the_results(letters, trend):
    assert one_test(letters)["trend"] == trend


def test_one_failure_is_not_flaky_if_one_commit_made_it_and_the_next_mended_it():
    assert one_test("PPFPP", "abcde")["trend"] == "stable"
    assert one_test("PPFPP", "abbde")["trend"] == one_test("PPFPP", "abcce")["trend"] == "flaky"


def test_a_broken_test_names_its_first_bad_run_and_its_last_good_one():
    test = one_test("PPSFSF", "abcdef")
    assert (test["since"], test["last_good"]) == ({"run": "run3", "commit": "d"}, {"run": "run1", "commit": "b"})
    assert (test["runs"], test["failed_runs"]) == (4, 2)


def test_a_night_on_which_all_failed_makes_no_test_flaky_but_many_such_nights_do():
    def nights(bad):
        return [[row(f"t{n}", "failed" if night in bad else "passed") for n in range(30)] for night in range(8)]

    once = conclusions(nights({3}))
    assert set(trends(once).values()) == {"stable"} and once["outbursts"] == ["run3"]
    assert set(trends(conclusions(nights({7}))).values()) == {"broken"}
    assert set(trends(conclusions(nights({1, 3, 5}))).values()) == {"flaky"}


def test_a_collection_error_ends_when_its_file_runs_again_and_a_removed_test_says_when_it_last_ran():
    errors = [row(name, "error", 0, ()) for name in ("mended.py", "still.py", "other.py::test_removed")]
    nights = [errors, *[[row("mended.py::test"), row("other.py::test"), errors[1]]] * 5]
    assert [test for test, trend in trends(conclusions(nights)).items() if trend == "broken"] == [
        "other.py::test_removed",
        "still.py",
    ]
    lines = summary_text(Findings(history_of(nights))).splitlines()
    assert [line.split()[1] for line in lines if "has not run since" in line] == ["other.py::test_removed"]


def timed(seconds, ranks=()):
    ranks = iter(ranks)
    return conclusions([row("t", seconds=each, ranks=next(ranks, 1))] for each in seconds)["tests"][0]


def test_slower_means_a_step_up_that_matters_and_has_lasted():
    test = timed([10, 11, 10, 9, 10, 20, 21, 20])
    assert (test["trend"], test["since"]["run"], test["seconds_before"], test["seconds"]) == ("slower", "run5", 10, 20)
    assert timed([0.1] * 3 + [1.5] * 3)["trend"] == "slower"
    for seconds in ([10] * 20 + [99], [10] * 20 + [11] * 20, [0.01] * 9 + [0.1] * 9, [1] * 30 + [9] * 30 + [1] * 3):
        assert timed(seconds)["trend"] == "stable"
    assert timed([10] * 9 + [40] * 9, ranks=[8] * 9 + [2] * 9)["trend"] == "stable"


def test_most_tests_that_take_twice_as_long_are_found():
    chance = random.Random(1)
    nights = (
        [row(f"t{n}", seconds=chance.lognormvariate(1, 0.2) * (2 if night >= 24 else 1)) for n in range(200)]
        for night in range(30)
    )
    assert list(trends(conclusions(nights)).values()).count("slower") >= 190


@pytest.mark.parametrize("nights", [8, 30, 100])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_under_one_in_a_hundred_sound_nodes_or_stable_tests_are_accused(layout, nights):
    nodes, tests = [], []
    for seed in range(25):
        team = Team(seed, nights, layout=layout)
        found = conclusions(team.nights())
        nodes += [node["suspect"] for node in found["nodes"]]
        tests += [test["trend"] != "stable" for test in found["tests"] if test["id"] in team.stable]
    assert len(nodes) > 200 and sum(nodes) < len(nodes) / 100
    assert len(tests) > 800 and sum(tests) < len(tests) / 100


@pytest.mark.parametrize("layout", ["random", "neighbours", "worlds"])
def test_a_bad_node_is_found_and_neither_its_neighbours_nor_its_victims_are_accused(layout):
    caught, others, victims, flaky = 0, [], [], []
    for seed in range(20):
        team = Team(seed, 100, layout=layout, bad_node="n7", bad_rate=0.3)
        found = conclusions(team.nights())
        others += [node["suspect"] for node in found["nodes"] if node["name"] != "n7"]
        if "n7" in found["exclude"].split(","):
            caught += 1
            victims += [test["trend"] != "stable" for test in found["tests"] if test["id"] in team.stable]
            flaky += [test["trend"] == "flaky" for test in found["tests"] if test["id"] in team.flaky]
    assert caught >= 19 and sum(others) < len(others) / 100
    assert sum(victims) < len(victims) / 100 and sum(flaky) > 0.9 * len(flaky)


def test_nodes_that_always_run_together_are_named_together():
    pairs = [("a1", "a2"), ("b1", "b2"), ("c1", "c2")] * 10
    found = conclusions([row("t", "failed" if "b1" in pair else "passed", nodes=pair)] for pair in pairs)
    assert found["exclude"] == "b1,b2" and found["nodes"][0]["always_with"] == ("b2",)


def test_a_node_that_is_often_lost_is_suspect_and_one_that_was_lost_once_is_not():
    nights = [[row("t", nodes=("n1", "n2", "n3", "n4"))]] * 20
    assert conclusions(nights, lost=[["n1"], *[["n3"]] * 6])["exclude"] == "n3"


def test_the_waives_name_each_flaky_test_and_nothing_else():
    flaky = ["a.py::test[x y]", "a.py::test_waived"]
    unspeakable = ["b.py::test[a] SKIP # ]", "c.py::test\n. SKIP"]
    nights = [
        [
            *(row(test, status) for test in (flaky[0], *unspeakable)),
            row(flaky[1], status.replace("failed", "xfailed"), waive="UNSTABLE"),
            row("a.py::test_broken", "failed"),
        ]
        for status in ["failed", "passed"] * 3
    ]
    text = waives_file(Findings(history_of(nights)), "", "waives")
    rules = parse_rules(text, "waives", (), waives=True)
    assert {rule.target: (rule.waive, rule.reason) for rule in rules} == dict.fromkeys(
        flaky, ("UNSTABLE", "failed in 3 of 6 runs")
    )
    assert text.count("cannot spell") == 2


def test_the_durations_are_recent_medians_of_passes_by_node_id():
    nights = [
        [row("a", seconds=seconds), row("b"), row("b #2", node_id="b"), row("never", "skipped", 0, ())]
        for seconds in (9, 9, 9, 2, 2, 50, 2, 2)
    ]
    nights.append([row("a", "failed", 600)])
    assert json.loads(durations_file(Findings(history_of(nights)), {})) == {"a": 2, "b": 2}
