"""A run is over only on evidence."""

import json
import os
import shutil

import pytest

from slurm_launch.cli import main
from tests.supplies import CHECKOUT


@pytest.fixture
def live(tmp_path, monkeypatch):
    """A run with no verdict yet, on a machine with no Slurm."""
    run = shutil.copytree(CHECKOUT / "tests/report/format-1", tmp_path / ".slurm-launch/run")
    journal = run / "attempts/2/journal-0.jsonl"
    journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:13]))
    (run / "result.json").unlink()
    (run / "private").mkdir()
    os.utime(run, (0, 0))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    return run


def test_while_squeue_fails_a_live_run_is_left_alone(live, tmp_path, capfd):
    (tmp_path / "squeue").write_text("#!/bin/sh\necho Socket timed out >&2; exit 1")
    (tmp_path / "squeue").chmod(0o755)
    for words in (["report"], ["report", "-o", "merged"], ["rerun"]):
        assert main(words) == 4 and "Socket timed out" in capfd.readouterr().err
    assert main(["clean", f"--node-dir={tmp_path}"]) == 0
    assert live.exists() and not (live / "result.json").exists()


def test_with_no_slurm_a_shard_that_has_no_verdict_is_merged_as_red(live, tmp_path):
    assert main(["report"]) == 4 and main(["report", "-o", "merged"]) == 12
    assert json.loads((tmp_path / "merged/result.json").read_text())["outcome"] == "infrastructure"
