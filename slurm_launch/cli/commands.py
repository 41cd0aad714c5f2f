"""The table of commands."""

from typing import NamedTuple


class Command(NamedTuple):
    """Where a command's code is, and how its --help opens. An internal command has no help."""

    function: str  # As MODULE.FUNCTION, in this package.
    operands: str = ""
    purpose: str = ""
    example: str = ""


COMMANDS = {
    "run": Command(
        "run.run",
        "-- COMMAND...",
        "Run a command on many nodes, follow it, and give one verdict",
        "-N 2 --ntasks-per-node 4 -- pytest tests/",
    ),
    "rerun": Command(
        "rerun.rerun",
        "[RUN_DIR]",
        "Run what failed or did not run again, with the same options and seed",
        "--only tests/test_io.py::test_read",
    ),
    "exec": Command(
        "execute.execute",
        "-- COMMAND...",
        "Under your own srun: install once on each node, wait for all ranks, and become the command",
        "--requirements requirements.txt -- pytest tests/",
    ),
    "script": Command(
        "run.script",
        "-- COMMAND...",
        "Stage a run and print its sbatch script, for you to submit",
        "-N 2 -- pytest tests/ >job.sbatch",
    ),
    "shard": Command(
        "run.shard",
        "-- COMMAND...",
        "Print the tests that a run would select, and submit nothing",
        "--splits 4 --group 1 -- pytest tests/",
    ),
    "attach": Command(
        "attach.attach",
        "[RUN_DIR]",
        "Follow a run to its end, retries included, and exit with its code",
        "results/nightly",
    ),
    "status": Command("status.status", "[RUN_DIR]", "Say how far a run is", "--json"),
    "stacks": Command("status.stacks", "[RUN_DIR]", "Show where every rank of a live run is now", "results/nightly"),
    "cancel": Command("attach.cancel", "[RUN_DIR]", "End a run and write its results", "results/nightly"),
    "report": Command(
        "report.report",
        "[RUN_DIR...]",
        "Write a run's results again, or merge those of shards",
        "-o merged shard1 shard2",
    ),
    "history": Command(
        "history.history",
        "[DIR...]",
        "Find flaky, broken and slower tests, bad nodes and the hours spent, over many runs",
        "--since 30d -o history.html",
    ),
    "doctor": Command(
        "doctor.doctor",
        "",
        "Check the cluster with a small job, and give a remedy for each fault",
        "-p gpu --gpus-per-node 1",
    ),
    "clean": Command(
        "clean.clean",
        "[DIR...]",
        "Remove old runs, and installs that nothing uses. With -N, a job does so on that many nodes too",
        "--older-than 30d --dry-run",
    ),
    # How the programs start each other.
    "_follow": Command("attach.follow_for_local_client"),
    "_submit": Command("attach.submit_for_local_client"),
    "_supervise": Command("internal.supervise"),
    "_agent": Command("internal.agent"),
    "_rank": Command("internal.rank"),
    "_wrapper": Command("internal.wrapper"),
    "_probe": Command("internal.probe"),
}


def overview() -> str:
    rows = "\n".join(f"  {name:9}{command.purpose}" for name, command in COMMANDS.items() if command.purpose)
    more = "`slurm-launch COMMAND --help` gives an example, and the options."
    return f"usage: slurm-launch COMMAND [OPTIONS]\n\n{rows}\n\n{more}"
