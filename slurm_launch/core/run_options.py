"""The options of `run`, and of one role."""

import re
import shlex

from slurm_launch.core.clock import parse_slurm_time
from slurm_launch.core.options import EntryOptions, Option, Options, filled, limit, optional, repeated, switch, whole

MAX_RANKS = 16384
_ranks = whole(1, MAX_RANKS)


def _word(text: str) -> str:
    if not text or "\n" in text or "\r" in text:
        raise ValueError("the value must be one line, and not empty")
    return text


def _nodes(text: str) -> str:
    for bound in text.split("-", 1):
        _ranks(bound)
    return text


def _gpus(text: str) -> str:
    if not re.fullmatch(r"([\w.-]+:)?\d+(,[\w.-]+:\d+)*", text):
        raise ValueError(f"{text!r} is not [TYPE:]COUNT")
    return text


def _slurm_time(text: str) -> str:
    parse_slurm_time(text)
    return text


def _judge(text: str) -> str:
    if text not in ("pytest", "exit-code"):
        raise ValueError(f"{text!r} is neither pytest nor exit-code")
    return text


def _command(text: str) -> tuple[str, ...]:
    return tuple(shlex.split(filled(text)))


class RoleOptions(EntryOptions):
    """What may differ from one role to the next."""

    nodes = optional(_nodes, "N", "number of nodes", "-N")
    ntasks = optional(_ranks, "N", "number of ranks", "-n")
    ntasks_per_node = optional(_ranks, "N", "ranks on each node")
    cpus_per_task = optional(whole(1, 65535), "N", "CPUs for each rank", "-c")
    gpus_per_node = optional(_gpus, "[TYPE:]N", "GPUs on each node")
    srun_arg = repeated(_word, "ARG", "one more argument for each srun of ranks")
    mpi = Option(_word, "pmix", "TYPE", "srun's MPI plugin: pmix for Open MPI, pmi2 for MPICH, or none")
    judge = optional(_judge, "HOW", "pytest or exit-code; by default it follows from the command")
    workers = optional(_command, "CMD", "leader mode: rank 0 runs the command, and the other ranks run CMD")
    scrub_mpi_env = switch("start the command without the step's PMI, MPI and Slurm rank variables")
    wrapper = optional(_command, "CMD", "start each rank through CMD, such as `apptainer exec image.sif`")
    container_image = optional(_word, "IMAGE", "start each rank in this image, through pyxis")
    container_mounts = repeated(_word, "SRC:DST", "more mounts for --container-image")


class RunOptions(RoleOptions):
    partition = optional(_word, "NAME", "Slurm partition", "-p")
    account = optional(_word, "NAME", "Slurm account", "-A")
    time = optional(_slurm_time, "TIME", "time limit as Slurm reads it: a bare number is minutes", "-t")
    sbatch_arg = repeated(_word, "ARG", "one more argument for sbatch")
    python = optional(_word, "PATH", "runs the launcher on the nodes; by default the client's, else python3")
    local = switch("no Slurm: ranks run on this machine, on -N pretend nodes")
    in_allocation = switch("use the salloc or sbatch allocation that this is started in")
    ssh = optional(_word, "HOST", "copy the working tree to HOST and submit from there")
    ssh_arg = repeated(_word, "ARG", "one more argument for ssh")
    ssh_dir = Option(_word, ".slurm-launch", "DIR", "where on HOST, from its home directory; the nodes must share it")
    run_dir = optional(filled, "DIR", "a new or empty directory; by default a new one in .slurm-launch/")
    detach = switch("submit, print the run directory and exit")
    queue_timeout = optional(limit, "TIME", "give up on a job that is pending for this long")
    retries = Option(whole(0, 100), "1", "N", "new submissions after an infrastructure failure")
    test_timeout = Option(limit, "10m", "TIME", "limit for each test; with 20s at least, also for collection")
    failure_grace = Option(limit, "15s", "TIME", "how long peers may stay in a test that one rank has left")
    heartbeat_timeout = Option(limit, "60s", "TIME", "a node or supervisor that is silent this long is lost")
    no_lockstep = switch("ranks do not wait for each other between tests")
    min_passed = Option(whole(0, 10**9), "0", "N", "fail if fewer tests pass")
    only = repeated(filled, "TEST", "run only this test, whatever the list and the shard say")
    test_list = optional(filled, "FILE", "run only the tests that this file lists")
    waives = repeated(filled, "FILE", "tests to skip, or whose failure is tolerated")
    platform = optional(filled, "NAME", "apply the lines that start with full:NAME/")
    splits = optional(whole(1, 10000), "N", "number of shards")
    group = optional(whole(1, 10000), "K", "the shard to run, from 1")
    durations_path = optional(filled, "FILE", "durations that balance the shards, in pytest-split's format")
    artifacts = repeated(filled, "GLOB", "node-local files to bring into the run directory")
    supervisor_host = optional(_word, "HOST", "how ranks reach the supervisor; by default its node's name")


class ConfigOptions(Options):
    config = optional(filled, "FILE", "TOML file or base64:TEXT; by default ./pyproject.toml")
    profile = optional(filled, "NAME", "apply [profiles.NAME] of the config")
