import json

import pytest

from slurm_launch.report.rank_outputs import merge_log_files
from slurm_launch.rundir.paths import RunDir


@pytest.mark.parametrize(("append", "before"), [(False, []), (True, ["old"])])
def test_each_part_of_a_log_file_is_added_once_however_often_the_results_are_written(tmp_path, append, before):
    run, target = RunDir(tmp_path), tmp_path / "tests.log"
    (run.records / "0").mkdir(parents=True)
    target.write_text("old\n")

    def log(*steps):
        for step in steps:
            (run.records / f"0/{step}-rank0.target").write_text(json.dumps([str(target), append]) + "\n")
            (run.records / f"0/{step}-rank0.log").write_text(f"{step}\n")
        assert not merge_log_files(run)
        return [line for line in target.read_text().splitlines() if not line.startswith("---")]

    assert log("tests-1.10", "tests-1.9") == log() == [*before, "tests-1.9", "tests-1.10"]
    assert log("tests-1r1.1") == [*before, "tests-1.9", "tests-1.10", "tests-1r1.1"]
