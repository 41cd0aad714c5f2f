"""Combine every rank's coverage data, and make the reports and the check that pytest-cov was asked for."""

from __future__ import annotations

import glob
import os
import re
from typing import Any

import coverage
from coverage.results import should_fail_under

_OURS = re.compile(r"slurm_launch[_/]plugin/")


def combine(job: dict[str, Any]) -> str:
    """`job` is what `CoverageData` and the supervisor have said. Returns why the run fails, if it does."""
    os.chdir(job.get("start", "."))
    if "data_file" in job:
        os.environ.pop("COVERAGE_FILE", None)
    settings = {"config_file": job.get("config", True), "source": job.get("source")}
    data_file = job.get("data_file") or coverage.Coverage(**settings).get_option("run:data_file")
    data = coverage.Coverage(data_file=str(data_file), **settings)
    if "reports" not in job and data.get_option("run:parallel"):
        # The user runs `coverage combine` next, and that fails if it finds nothing to do.
        data = coverage.Coverage(data_file=f"{data_file}.{os.urandom(6).hex()}", **settings)
    data.set_option("run:parallel", False)
    # A package has another path on each node that installed it.
    paths: Any = data.get_option("paths")
    installs = [os.environ["SLURM_LAUNCH_PREFIX"], os.path.join(job["node_root"], "*", "*", "*", "try-??????")]
    data.set_option("paths", {**paths, "slurm-launch": installs})
    if job.get("append"):
        data.load()
    else:
        data.erase()
    pattern = os.path.join(glob.escape(job["directory"]), "*", job.get("subdirectory", ""), ".coverage*")
    if files := glob.glob(pattern):
        data.combine(files, keep=True)
    measured = data.get_data()
    ours = [path for path in measured.measured_files() if _OURS.search(path)]
    if ours and hasattr(measured, "purge_files"):  # Since coverage 7.2.
        measured.purge_files(ours)
    data.save()
    if "reports" not in job or (job["failed"] and job["no_cov_on_fail"]):
        return ""
    return _report_and_check(data, job)


def _report_and_check(data: coverage.Coverage, job: dict[str, Any]) -> str:
    if job["precision"] is not None:
        data.set_option("report:precision", job["precision"])
    try:
        with open(os.devnull, "w") as nowhere:
            total = data.report(file=nowhere, ignore_errors=True)
        for kind, target in job["reports"].items():
            _report(data, kind, target)
    except coverage.CoverageException as error:  # To pytest-cov too, this fails only a threshold.
        print(f"no report: {error}")
        total = 0
    precision: Any = data.get_option("report:precision")
    if not (threshold := job["fail_under"]):
        return ""
    if should_fail_under(total, threshold, precision):
        return f"coverage is {total:.2f}%, below the required {threshold}%"
    print(f"coverage is {total:.2f}%, and {threshold}% is required")
    return ""


def _report(data: coverage.Coverage, kind: str, target: str | None) -> None:
    if kind.startswith("term"):
        missing = kind == "term-missing" or None
        data.report(show_missing=missing, skip_covered=target == "skip-covered" or None, ignore_errors=True)
    elif kind.startswith("markdown"):
        with open(target or "coverage.md", "a" if kind.endswith("append") else "w") as file:
            data.report(file=file, output_format="markdown", ignore_errors=True)
    elif kind == "html":
        data.html_report(directory=target, ignore_errors=True)
    elif kind == "annotate":
        data.annotate(directory=target, ignore_errors=True)
    elif kind:
        getattr(data, f"{kind}_report")(outfile=target, ignore_errors=True)
