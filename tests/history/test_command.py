"""`slurm-launch history`, on files."""

import json
import time
from html.parser import HTMLParser

import pytest

from slurm_launch.cli import main
from tests.history.simulated import DAY, FIRST_NIGHT, Team, row, write_run


@pytest.fixture
def history(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)

    def call(*words, expect=0):
        assert main(["history", *map(str, words)]) == expect
        output, errors = capfd.readouterr()
        return json.loads(output) if "--json" in words else output, errors

    return call


def run_ids(found):
    return [run["id"] for run in found["runs"]]


def test_four_nights_of_real_runs_tell_flaky_from_broken_and_feed_the_next(local):
    local.plain_tests(
        """
        night = int(os.environ["NIGHT"])
        def test_flaky(): assert night != 1
        def test_broken(): assert night < 3
        def test_sound(): pass
        """
    )
    for night in range(4):
        run = local.run("--mpi=none", f"--env=NIGHT={night}", "--", "pytest", shape=("-N", "2"), expect=night % 2)
    found = json.loads(local.tool("history", "--json", "--write-waives=w.txt", "--write-durations=d.json").output)
    trends = {test["id"].partition("::")[2]: test["trend"] for test in found["tests"]}
    assert trends == {"test_flaky": "flaky", "test_broken": "broken", "test_sound": "stable"}
    assert found["tests"][0]["since"]["run"] == found["runs"][3]["id"]
    held = sum(
        2 * json.loads(path.read_text())["attempts"][0]["seconds"] for path in run.dir.parent.glob("*/result.json")
    )
    assert sum(found["node_hours"].values()) * 3600 == pytest.approx(held, abs=0.1)
    taken = ("--waives=w.txt", "--durations-path=d.json", "--splits=1", "--group=1")
    assert local.run("--mpi=none", "--env=NIGHT=1", *taken, "--", "pytest").counts == {"passed": 2, "xfailed": 1}


def test_runs_are_found_at_any_depth_ordered_by_their_start_and_read_once(history, tmp_path):
    for name, night in (("a/reports/x", 10), ("b", 2), ("c/d/e/.slurm-launch/y", 1), ("copy", 2)):
        write_run(tmp_path / "downloads" / name, night, [row("t")])
    (tmp_path / "downloads/a/loop").symlink_to(tmp_path / "downloads")
    found, errors = history("downloads", "downloads/b", "--json")
    assert run_ids(found) == ["run1", "run2", "run10"] and "1 duplicate" in errors
    age = time.time() - FIRST_NIGHT - 5 * DAY
    assert run_ids(history("downloads", "--json", f"--since={age}")[0]) == ["run10"]


@pytest.mark.parametrize(
    ("name", "content", "why"),
    [
        ("run.json", b"{", "run.json is damaged"),
        ("result.json", None, "not finished"),
        ("result.json", b"[]", "damaged"),
        ("usage.json", b'{"node_seconds": 1}', "damaged"),
        ("tests.jsonl", b"", "tests.jsonl is empty"),
        ("tests.jsonl", b"\xff\0", "tests.jsonl is not JSON lines"),
        ("tests.jsonl", json.dumps(row("t", "failed")).encode() + b'\n{"id":"u","sta', "tests.jsonl is not JSON lines"),
        ("tests.jsonl", b'{"id":"t"}\n', "lacks"),
        ("tests.jsonl", json.dumps(row("t", seconds=float("nan"))).encode(), "not a number of seconds"),
        ("tests.jsonl", json.dumps(row(["t"])).encode(), "damaged"),
    ],
)
def test_a_damaged_or_unfinished_run_is_skipped_whole_with_a_warning(history, tmp_path, name, content, why):
    write_run(tmp_path / "good", 1, [row("t")])
    file = write_run(tmp_path / "bad", 2, [row("t", "failed")]) / name
    file.unlink()
    if content is not None:
        file.write_bytes(content)
    found, errors = history(".", "--json")
    assert run_ids(found) == ["run1"] and [test["trend"] for test in found["tests"]] == ["stable"]
    assert errors.startswith(f"slurm-launch: warning: skipped {tmp_path}/bad") and why in errors


def test_what_holds_no_runs_is_refused(history, tmp_path):
    (tmp_path / "reports.zip").touch()
    assert ".slurm-launch: no such directory" in history(expect=4)[1]
    assert "unpack it" in history("reports.zip", expect=4)[1]
    assert "no finished run" in history(".", expect=4)[1]


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.names, self.text = set(), ""
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.names.add(tag)

    def handle_data(self, data):
        self.text += data


def test_the_table_and_the_page_name_every_finding_and_an_id_stays_text(history, tmp_path):
    odd = "test_it.py::test[<script>&]"
    for night, rows in enumerate(Team(3, nights=60, nodes=8, bad_node="n7", bad_rate=0.3).nights()):
        rows += [
            row(odd, "failed" if night > 56 else "passed"),
            row("slow", seconds=900 if night > 50 else 100, gpus=40),
        ]
        write_run(tmp_path / ".slurm-launch" / str(night), night, rows, f"c{night}")
    table, _ = history("-o", "pages/history.html")
    page = Tags((tmp_path / "pages/history.html").read_text())
    facts = (
        odd,
        "since run57 (commit c57); last passed at c56",
        "100s -> 15m since run51",
        "--exclude n7",
        "GPU-hours",
    )
    assert [fact for fact in facts if fact not in table or fact not in page.text] == []
    assert "svg" in page.names and "script" not in page.names and len(table.splitlines()) < 30
    slow = next(test for test in history("--json")[0]["tests"] if test["id"] == "slow")
    assert (slow["node_hours"], slow["gpu_hours"]) == pytest.approx((13200 / 3600, 40 * 13200 / 3600))


def test_writing_waives_and_durations_loses_nothing(history, tmp_path):
    for night in range(6):
        status = "failed" if night % 2 else "passed"
        write_run(
            tmp_path / "runs" / str(night), night, [row("a.py::t", status), row("b.py::t", status), row("c.py::t")]
        )
    own = "# ours\nb.py SKIP (the new driver)\nelsewhere.py::t UNSTABLE (failed in 1 of 2 runs)\n"
    waives, durations = tmp_path / "waives", tmp_path / "durations"
    waives.write_text(own + "c.py::t UNSTABLE (failed in 1 of 2 runs)")
    durations.write_text('{"elsewhere.py::t": 7, "c.py::t": 9}')
    for _ in range(2):
        history("runs", "--write-waives=waives", "--write-durations=durations")
    assert (
        waives.read_text() == own + "# Suggested by `slurm-launch history`.\na.py::t UNSTABLE (failed in 3 of 6 runs)\n"
    )
    assert json.loads(durations.read_text()) == {"elsewhere.py::t": 7, "a.py::t": 1, "b.py::t": 1, "c.py::t": 1}
    assert "waives is not a JSON object" in history("runs", "--write-durations=waives", expect=4)[1]
    assert waives.read_text().startswith(own)
