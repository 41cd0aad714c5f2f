"""A new run of what an earlier one failed or did not run, with its options and seed."""

from collections.abc import Mapping

from slurm_launch.client.request.config import overlay
from slurm_launch.client.request.resolve import Request, configure, request_for, rerun_flags
from slurm_launch.client.request.roles import RolePlan, inherited_by
from slurm_launch.core.files import is_listed
from slurm_launch.core.options import Raw, Trait, opposite
from slurm_launch.core.outcome import Status, UsageError
from slurm_launch.core.run_options import ConfigOptions, RoleOptions, RunOptions
from slurm_launch.results.verdict import Verdict
from slurm_launch.rundir.spec import Role


def unfinished_tests(verdict: Verdict) -> list[str]:
    ledger = verdict.ledgers[0]
    strict = ledger.info.fail_on_flaky or ledger.plan.fail_on_flaky
    return [
        judged.test
        for judged in (result.judged for result in verdict.results)
        if judged.status.red or judged.status is Status.NOT_RUN or (strict and ledger.is_flaky(judged))
    ]


def rerun_request(verdict: Verdict, flags: Mapping[str, Raw]) -> Request:
    """A red run in which no test is to blame is run again whole."""
    run, info = verdict.ledgers[0].run, verdict.ledgers[0].info
    if not is_listed(run.spec_file):
        raise UsageError(f"{run.spec_file} is missing, and held the run's options; use the report's rerun commands")
    spec = run.spec()
    chosen = dict(configure(flags, ()).raw_options if ConfigOptions(flags).given_any else flags)
    tests = unfinished_tests(verdict) if info.judges_pytest else []
    dropped = set(RunOptions.keys_with(Trait.NOT_IN_RERUN))
    if not tests:
        dropped -= set(RunOptions.keys_with(Trait.NEEDS_PYTEST | Trait.SHARD))  # It selects the same tests again.
    if any(chosen.get(key) for key in RunOptions.keys_with(Trait.BACKEND)):
        dropped |= set(RunOptions.keys_with(Trait.BACKEND))
    raw_options = {key: raw for key, raw in spec.raw_options.items() if key not in dropped}
    raw_options["seed"] = str(info.hash_seed)
    if tests:
        raw_options["only"] = tests
    if spec.judged.placement is not None and (resources := RoleOptions.among(chosen, Trait.SBATCH)):
        raise UsageError(f"--{min(resources)} would change the places of the run's roles; use `run` for that")

    def updated(role: Role) -> Role:
        if role.placement is None:
            return role._replace(raw_options=overlay(role.raw_options, RoleOptions.among(chosen)))
        return role._replace(raw_options=overlay(role.raw_options, inherited_by(chosen, judged=role is spec.judged)))

    roles = RolePlan(updated(spec.judged), tuple(map(updated, spec.services)), {})
    replaced = (dropped | flags.keys()) - set(RunOptions.keys_with(Trait.VARIABLES))
    spellings = {flag for key in replaced for flag in (f"--{key}", opposite(key))}
    shown = [word for word in info.rerun if word.partition("=")[0] not in spellings]
    return request_for(raw_options | chosen, roles, (*shown, *rerun_flags(flags)))
