"""What runs once, after the last world, under the Python of the tests.

    python plugin.zip TASK JOB_FILE

A task prints what the user is to see. If it fails, its last line says why.
"""

from __future__ import annotations

import json
from typing import Any


def main(task: str, job_file: str) -> str | None:
    try:
        with open(job_file, "rb") as file:
            return _run(task, json.load(file)) or None
    except Exception as error:  # The user's config, paths and conftests are all in play here.
        return f"{type(error).__name__}: {error}".replace("\n", " ")


def _run(task: str, job: dict[str, Any]) -> str:
    # Each needs a package that only its own suites have.
    if task == "coverage":
        from .combine import combine as run
    elif task == "snapshots":
        from .snapshots import settle as run
    else:
        from .replay import replay as run
    return run(job)
