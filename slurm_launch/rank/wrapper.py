"""Carry a rank into a container through --wrapper, whatever that does to its environment."""

import json
import os
from typing import NoReturn

from slurm_launch.core.environment import NODE_ROOT, carried_into_container
from slurm_launch.core.run_options import RoleOptions
from slurm_launch.core.step import StepSpec
from slurm_launch.node.directory import NodeDir, user_root
from slurm_launch.node.identity import identify
from slurm_launch.rank.entrypoint import exec_command


def enter_wrapper(step_file: str, launch_script: str) -> NoReturn:
    step = StepSpec.read(step_file)
    options, identity = RoleOptions(step.raw_options), identify(os.environ)
    node_dir = NodeDir(user_root(options.node_dir, os.environ), identity.node)
    entry = node_dir.job_entry(step.job_key)
    node_dir.hold(entry)
    env = {**os.environ, NODE_ROOT: node_dir.root}
    saved = os.path.join(entry, f"{step.name}-rank{identity.rank}.env")
    with open(saved, "w") as file:
        json.dump({name: env[name] for name in carried_into_container(env)}, file)
    run_dir = os.path.dirname(os.path.dirname(step_file))
    # PMIx shares memory with its clients through files in its server's directory.
    mounts = filter(None, (step.directory, run_dir, node_dir.root, env.get("PMIX_SERVER_TMPDIR")))
    env["SLURM_LAUNCH_MOUNTS"] = ",".join(mounts)
    for name in ("APPTAINER_BIND", "SINGULARITY_BIND"):
        # Apptainer ignores SINGULARITY_BIND once we set APPTAINER_BIND, so the user's value is copied.
        users = os.environ.get(name, os.environ.get("SINGULARITY_BIND"))
        env[name] = ",".join(filter(None, (users, env["SLURM_LAUNCH_MOUNTS"])))
    exec_command([*(options.wrapper or ()), "/bin/sh", launch_script, "_rank", step_file, saved], env)


def restore_environment(saved: str) -> None:
    with open(saved) as file:
        os.environ.update(json.load(file))
