import os
import shutil
import subprocess
import xml.etree.ElementTree as ET
from html.parser import HTMLParser
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurm_launch.cli import main
from slurm_launch.core.outcome import Outcome, Status
from slurm_launch.report.html import report_html
from slurm_launch.report.junit import junit_xml
from slurm_launch.results.verdict import decide
from slurm_launch.rundir.events import Concluded, Finding, Judged
from tests.report.samples import WHOLE, new_ledger, opening

TESTS = ("a", "b", "c")
verdicts = st.builds(
    lambda test, status: Judged(test, status),
    st.sampled_from(TESTS),
    st.sampled_from([status for status in Status if status is not Status.NOT_RUN]),
)
conclusions = st.sampled_from(
    [[], [WHOLE], [WHOLE], [Concluded(Outcome.INFRASTRUCTURE, "x")], [Concluded(Outcome.CANCELLED, "x")]]
)
attempts = st.builds(lambda judged, end: [*opening(TESTS), *judged, *end], st.lists(verdicts, max_size=5), conclusions)


@given(st.lists(attempts, max_size=3))
def test_green_needs_every_test_no_failure_ever_and_a_last_attempt_that_ended_whole(history):
    verdict = decide(new_ledger(*history))
    judged = [event for events in history for event in events if isinstance(event, Judged)]
    complete = {event.test for event in judged} == set(TESTS) and history[-1][-1] is WHOLE
    failed = {event.test for event in judged if event.status.red}
    assert (verdict.outcome is Outcome.PASSED) == (complete and not failed)
    assert {result.judged.test for result in verdict.failures} == failed
    suite = ET.fromstring(junit_xml(verdict))[0]
    assert bool(int(suite.get("failures")) + int(suite.get("errors"))) == (verdict.outcome is not Outcome.PASSED)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, [name for name, _ in attributes]))

    def handle_data(self, data):
        self.text += data


def failing(text, hosts=("n1", "n2"), ranks=None):
    judged = Judged(
        f"t[{text}]",
        Status.FAILED,
        1,
        "step",
        text,
        (Finding(text, text, "1"),),
        ranks or {"failed": "1", "passed": "0"},
    )
    return decide(new_ledger([*opening([], hosts), judged, WHOLE]))


nasty = st.lists(
    st.sampled_from(["<script>", "</pre>", '"><a', "&", "]]>", "\x00", "\x1b[0m", "\ud800", "\uffff"]) | st.text(),
    min_size=1,
)


@settings(max_examples=50)
@given(nasty.map(lambda parts: "x" + "".join(parts)))
def test_whatever_a_test_prints_stays_text(text):
    assert len(ET.fromstring(junit_xml(failing(text))).findall(".//failure")) == 1
    html = report_html(failing(text), Path("/shared/run"))
    assert Page(html.encode().decode()).tags == Page(report_html(failing("x"), Path("/shared/run"))).tags


def test_the_page_does_not_grow_with_the_number_of_ranks():
    def size(count):
        hosts = tuple(f"n{rank // 8}" for rank in range(count))
        return len(report_html(failing("x", hosts, {"failed": "1", "stuck": f"0,2-{count - 1}"}), Path("/")))

    assert size(8192) < 1.1 * size(1024)


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "run")


def test_chromium_shows_the_cause_before_the_grid_and_the_timeline(released, tmp_path, needs):
    needs("chromium")
    main(["report", str(released)])
    quiet = [
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ]
    argv = [
        "chromium",
        "--headless",
        *quiet,
        *["--no-sandbox"] * (os.geteuid() == 0),
        f"--user-data-dir={tmp_path}/profile",
    ]
    dom = subprocess.run(
        [*argv, "--dump-dom", (released / "report.html").as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
        check=True,
    )
    page = Page(dom.stdout.partition("<body>")[2])
    assert page.text.startswith("failed (exit 1)test_solver.py::") and page.text.index("need a look") < page.text.index(
        "Idle:"
    )
    assert not [tag for tag, names in page.tags if tag == "script" or {"src", "style"} & set(names)]
