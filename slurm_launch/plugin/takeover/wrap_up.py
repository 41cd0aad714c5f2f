"""What runs once, after the last world, under the Python of the tests.

    python plugin.zip TASK JOB_FILE

A task prints what the user is to see. If it fails, its last line says why.
"""

from __future__ import annotations

import json


def main(task: str, job_file: str) -> str | None:
    with open(job_file, "rb") as file:
        job = json.load(file)
    # Each needs a package that only its own suites have.
    if task == "coverage":
        from .combine import combine as run
    elif task == "snapshots":
        from .snapshots import settle as run
    else:
        from .replay import replay as run
    return run(job) or None
