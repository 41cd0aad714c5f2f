"""Slurm's commands and pyslurm keep one contract.

pyslurm builds only against the Slurm of its own release. PyPI has it for 25.11, and Debian has no such Slurm.
So for 24.11 the download is edited: what 24.11 lacks is left out, and a job's steps are asked for in its way.
"""

import os
import re

import pytest

from tests import supplies
from tests.cluster.harness import slurm_release

CONTRACT = """
import subprocess, time
from slurm_launch.backends.pyslurm_queries import PyslurmQueries
from slurm_launch.rundir.spec import JobRef
queries = PyslurmQueries()
def submit(*options):
    return JobRef(subprocess.check_output(["sbatch", "--parsable", *options, "--wrap", "sleep 100"], text=True).strip())
def await_phase(job, phase):
    for _ in range(300):
        if (status := queries.status(job)).phase.value == phase: return status
        time.sleep(0.1)
held, running = submit("--begin=now+1hour"), submit("-N2")
status = await_phase(held, "pending")
print(status.state, status.reason, bool(status.start), status.partitions)
status = await_phase(running, "running")
print(status.state, status.nodes, status.preempted)
print(queries.cancel(held), queries.cancel(running), await_phase(running, "ended").state)
print(queries.status(JobRef("999999")).phase.value, queries.in_use)
"""
ANSWERS = ["PENDING BeginTime True ('batch',)", "RUNNING n[1-2] False", "True True CANCELLED"]

UNUSED = ("deprecated", "core/node", "core/partition", "core/reservation", "core/slurmctld/*")
# Files, a pattern, and what replaces it.
FOR_24_11 = (
    ("version.py", r"25\.11\.2", "24.11.0"),
    (
        "__init__.py",
        r"from pyslurm\S* import slurmctld|.*\.(deprecated|node|partition|reservation) import (\([^)]*\)|.*)",
        "",
    ),
    ("settings.pyx", r"from pyslurm.core import slurmctld", "slurmctld = None"),
    ("*/**/*.pyx", r"return .*ptr\.(cwd|resv_req|segment_size|tres_fmt_alloc_str|licenses_allocated)\b.*", "pass"),
    ("*/**/*.pyx", r"return .*(_SEGMENTS|_get_stdio\(self|ptr\.submit_line).*", "pass"),
    ("*/**/*.pyx", r"slurm\.\w+_stdio_fields\(.*", "NULL"),
    ("db/step.pyx", r"return .*ptr\.timelimit.*", "pass"),
    ("core/job/*.pyx", r"\b(resp|changes\.ptr|msg)\.step_id\.job_id", r"\1.job_id"),
    ("core/job/*.pyx", r"js\.umsg\.step_id = .*|verify_rpc\(slurm_\w+_job_step\(.*", "pass"),
    ("core/job/step.pyx", r"(slurm_get_job_steps\()&(\w+)", r"\g<1>0, \2.job_id, \2.step_id"),
    ("slurm/slurm.h.pxi", r"(slurm_get_job_steps\()[^,]+", r"\1time_t since, uint32_t job, uint32_t step"),
    ("slurm/slurm.h.pxi", r"(struct (job_descriptor|submit_response_msg)\w*:\n)", r"\1        uint32_t job_id\n"),
)


def build(directory):
    source = supplies.unpack_source("pyslurm==25.11.2", directory)
    for unused in UNUSED:
        for path in source.glob(f"pyslurm/{unused}.pyx"):
            path.unlink()
    for files, pattern, replacement in FOR_24_11:
        for path in source.glob(f"pyslurm/{files}"):
            path.write_text(re.sub(pattern, replacement, path.read_text()))
    env = os.environ | {"SLURM_LIB_DIR": f"/usr/lib/{os.uname().machine}-linux-gnu", "CFLAGS": "-O0 -g0"}
    supplies.pip("install", "--target", directory / "installed", source, env=env)


def test_the_commands_keep_the_contract_and_take_over_from_a_pyslurm_of_another_release(slurm):
    slurm.write("pyslurm.py", "__version__ = '18.8.1'")
    assert slurm.spawn("python", "-c", CONTRACT).wait(0).output.splitlines() == [*ANSWERS, "ended False"]


def test_pyslurm_keeps_the_contract_and_follows_and_cancels_a_run(slurm):
    if slurm_release() != (24, 11):
        pytest.skip("pyslurm is built only for Slurm 24.11")
    slurm.env["PYTHONPATH"] = str(supplies.cached("pyslurm-24.11-edited", build) / "installed")
    assert slurm.spawn("python", "-c", CONTRACT).wait(0).output.splitlines() == [*ANSWERS, "ended True"]
    run = slurm.run("-v", "--queue-timeout=1", "-p", "closed", "--", "true", expect=12)
    assert "PartitionDown" in run.result["cause"]
    assert "$ pyslurm status" in run.output and "$ pyslurm cancel" in run.output and "$ squeue" not in run.output
