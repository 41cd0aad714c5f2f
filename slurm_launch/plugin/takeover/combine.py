"""Combine every rank's coverage data, and make the reports that pytest-cov was asked for.

    python plugin.zip DATA_DIRECTORY NODE_ROOT PYTEST_COV_OPTIONS

This file is staged as the plugin's `__main__`. It runs under the Python of the tests, which has coverage.
"""

from __future__ import annotations

import glob
import json
import os
import re
import sys
from typing import Any

import coverage

BELOW_THRESHOLD = 2
_OURS = re.compile(r"slurm_launch[_/]plugin/")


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
    else:
        getattr(data, f"{kind}_report")(outfile=target, ignore_errors=True)


def main(directory: str, node_root: str, wanted: str) -> int:
    options: dict[str, Any] = json.loads(wanted or "{}")
    data = coverage.Coverage(config_file=options.get("config", True))
    if not options and data.get_option("run:parallel"):
        # The user runs `coverage combine` next, and that fails if it finds nothing to do.
        data = coverage.Coverage(data_file=f"{data.get_option('run:data_file')}.{os.urandom(6).hex()}")
    # A package has another path on each node that installed it.
    paths: Any = data.get_option("paths")
    installs = [os.environ["SLURM_LAUNCH_PREFIX"], os.path.join(node_root, "*", "*", "*", "try-??????")]
    data.set_option("paths", {**paths, "slurm-launch": installs})
    if options.get("append"):
        data.load()
    data.combine(glob.glob(os.path.join(glob.escape(directory), "*", ".coverage*")), keep=True)
    measured = data.get_data()
    if hasattr(measured, "purge_files"):  # Since coverage 7.2.
        measured.purge_files([path for path in measured.measured_files() if _OURS.search(path)])
    data.save()
    for kind, target in options.get("reports", {}).items():
        _report(data, kind, target)
    if threshold := options.get("fail_under"):
        with open(os.devnull, "w") as nowhere:
            total = data.report(file=nowhere, ignore_errors=True)
        precision: Any = data.get_option("report:precision")
        if round(total, precision) < threshold or total < threshold == 100:
            print(f"coverage is {total:.2f}%, below the required {threshold}%")
            return BELOW_THRESHOLD
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
