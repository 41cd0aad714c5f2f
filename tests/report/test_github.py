"""What GitHub Actions is given, read as its runner reads it."""

import json
import re
from html import unescape
from urllib.parse import unquote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_launch.core.outcome import Outcome
from slurm_launch.report.github import MAX_SUMMARY_BYTES, annotations, job_summary
from slurm_launch.results.verdict import decide
from slurm_launch.rundir.events import Blame, Concluded, Finding, Judged, Planned, Retried
from tests.report.samples import WHOLE, failed, new_ledger, opening, passed

FORGERIES = "\n::error::forged\n  ::stop-commands::forged\r::warning::forged\nsee ##[error]forged\n"
PIECES = st.sampled_from(["\n", "\r", "\u2028", "::", "##[", "]", "%0A", ",", "</pre>", "<img>", "`", "\x1b[0m", "a"])
TEXT = st.lists(PIECES, min_size=1).map("".join)
SUITE = f"""
@pytest.mark.parametrize("text", ["##[error]forged"])
def test_loud(text):
    print({FORGERIES!r}, end="no end of line", flush=True)
    assert rank == 0, {FORGERIES!r}
"""


def obeyed(output):
    """The lines that the runner takes as commands, but for those of the brackets."""
    commands, token = [], None
    for line in re.split("[\r\n]", output):
        if token:
            token = None if line == f"::{token}::" else token
        elif line.startswith("::stop-commands::"):
            token = line.rpartition("::")[2]
            assert re.fullmatch("[0-9a-f]{32}", token)
        elif line.lstrip().startswith("::") or "##[" in line:
            commands.append(line)
    assert not token
    return commands


def parsed(command):
    _, head, message = command.split("::", 2)
    level, _, pairs = head.partition(" ")
    properties = {name: unquote(value) for name, value in (pair.split("=", 1) for pair in pairs.split(","))}
    return {"level": level, "message": unquote(message), **properties}


def verdict_of(*events, rootdir="/shared", ending=WHOLE):
    tests = tuple(event.test for event in events if isinstance(event, Judged))
    return decide(new_ledger([*opening(())[:2], Planned(tests, rootdir=rootdir), *events, ending]))


@pytest.mark.parametrize(
    ("rootdir", "workspace", "file", "place"),
    [
        ("/shared", "/shared", "lib/a,b:c.py", ("lib/a,b:c.py", "7")),
        ("/shared/part", "/shared", "../lib.py", ("lib.py", "7")),
        ("/far/id/tree/part", "/", "lib.py", ("shared/part/lib.py", "7")),
        ("/shared/part", "/shared", "/usr/lib/python3/json.py", ("part/test_it.py", None)),
        ("", "/", "", ("shared/test_it.py", None)),
        ("/shared", "/another/checkout", "lib.py", ("lib.py", "7")),
    ],
)
def test_a_failure_is_pinned_from_the_workspace(rootdir, workspace, file, place):
    verdict = verdict_of(failed("test_it.py::test_a", file=file, line=7 if file else 0), rootdir=rootdir)
    (found,) = map(parsed, annotations(verdict, workspace))
    assert (found["file"], found.get("line")) == place and found["title"] == "test_it.py::test_a"
    assert found["message"].startswith("rank 1 on n2: it broke\n") and "traceback of it broke" in found["message"]


def test_a_fault_outside_the_tests_is_an_error_and_a_flaky_test_a_warning():
    flake = Retried(failed("t.py::a", file="t.py", line=3), Blame.TEST)
    verdict = verdict_of(flake, passed("t.py::a"), ending=Concluded(Outcome.INFRASTRUCTURE, "n2 was lost"))
    error, warning = map(parsed, annotations(verdict, "/shared"))
    assert (error["level"], error["message"].strip()) == ("error", "n2 was lost")
    assert (warning["level"], warning["title"], warning["line"]) == ("warning", "flaky: t.py::a", "3")
    assert annotations(verdict_of(passed("t.py::a")), "/shared") == []


def test_many_long_failures_stay_within_the_runners_limits():
    same_line = [failed(f"t.py::same[{number}]", file="t.py", line=1) for number in range(30)]
    others = [failed(f"t.py::t{number}", "<" * 9000 + "the end", file="t.py", line=2 + number) for number in range(300)]
    verdict = verdict_of(*same_line, *others)
    found = list(map(parsed, annotations(verdict, "/shared")))
    assert [each.get("line") for each in found] == [*"123456789", None] and found[-1]["title"].startswith("292 more")
    assert "same[1]" in found[0]["message"] and found[1]["message"].endswith("the end")
    assert max(len(each["message"]) for each in found) <= 4096
    assert b"130 more tests" in job_summary(verdict)
    for room in (MAX_SUMMARY_BYTES, 300_000, 10):
        assert len(job_summary(verdict, room)) <= room
    assert job_summary(verdict, 300_000).endswith(b"junit.xml.</p>\n\n")


@given(TEXT)
def test_no_text_leaves_its_annotation_or_becomes_markup(text):
    def verdict_with(text):
        judged = failed(f"t.py::{text}", text, file=f"a{text}", line=1)
        return verdict_of(judged._replace(findings=(Finding(text, text),)))

    (command,) = annotations(verdict_with(text), "/shared")
    assert command.splitlines() == [command] and "##[" not in command
    assert set(parsed(command)) == {"level", "message", "file", "line", "title"}
    summary, plain = (job_summary(verdict_with(each)).decode() for each in (text, "plain"))
    assert re.findall("<[^>]*>", summary) == re.findall("<[^>]*>", plain)
    # Markdown leaves alone a line that opens with one of these tags.
    assert all(re.match("<(h3|p|table|details)>", line) for line in summary.splitlines() if line)


def under_github(site):
    summary = site.dir / "summary.md"
    return {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(summary), "GITHUB_WORKSPACE": str(site.dir)}


def check_red_output(output):
    (error,) = map(parsed, obeyed(output))
    assert (error["level"], error["file"]) == ("error", "test_it.py") and "test_loud" in error["title"]
    assert "::stop-commands::forged" in output


def test_no_command_prints_what_a_test_could_have_the_runner_obey(local):
    local.plain_tests(SUITE)
    env = under_github(local)
    run = local.run("--mpi=none", "--", "pytest", "-s", shape=("-N", "2"), env=env, expect=1)
    check_red_output(run.output)
    assert "rank 1 on node2" in unescape((local.dir / "summary.md").read_text())
    for command in ("attach", "report", "rerun"):
        check_red_output(local.tool(command, run.dir, env=env, expect=1).output)
    assert (local.dir / "summary.md").read_text().count("<h3>slurm-launch: failed") == 4
    for words in (("status", run.dir), ("history",), ("shard", "--", "pytest"), ("status", "##[error]forged")):
        output = local.tool(*words, env=env, expect=None).output
        assert "##[error]forged" in output and not obeyed(output)
    for words in (("status", run.dir), ("history",)):
        output = local.tool(*words, "--json", env=env).output
        assert "##[error]forged" in str(json.loads(output)) and not obeyed(output)


def test_what_a_script_reads_is_unchanged_and_a_summary_that_fails_changes_no_verdict(local):
    local.plain_tests("def test_it(): pass")
    env = under_github(local) | {"GITHUB_STEP_SUMMARY": str(local.dir / "absent/summary.md")}
    assert local.tool("shard", "--", "pytest", env=env).output == "test_it.py::test_it\n"
    run = local.start("--mpi=none", "--detach", "--", "pytest", shape=("-N", "1"), env=env).wait(0)
    assert run.output == f"{run.dir}\n"
    assert "could not write the job summary" in local.tool("attach", run.dir, env=env).output
    assert "::stop-commands" not in local.tool("attach", run.dir).output
