"""Whether a pending job alone asks for more than a user, an account or a QOS may have at once.

Slurm gives such a job the same reason as one that only waits for others to end, and --test-only accepts it.
"""

import re

from slurm_launch.backends.slurm_commands import call, on_cluster
from slurm_launch.rundir.spec import JobRef

_MEGABYTES = {"K": 1 / 1024, "G": 1024, "T": 1024**2, "P": 1024**3}
# For the reasons, the field of `scontrol show assoc_mgr` that holds the limit.
_LIMITS = {r"QOSMax\w+PerUser(Limit)?": "MaxTRESPU", r"Max\w+PerAccount": "MaxTRESPA", r"(QOS|Assoc)Grp\w+": "GrpTRES"}


def limit_behind(reason: str) -> str:
    return next((field for reasons, field in _LIMITS.items() if re.fullmatch(reasons, reason)), "")


def exceeds(request: str, field: str, records: str) -> bool:
    """`request` is like "cpu=2,mem=1G". Where several records limit one resource, the most generous counts."""
    limits = ",".join(re.findall(rf"\b{field}=(\S+)", records))
    for resource, amount, unit in re.findall(r"([^,=\s]+)=([\d.]+)([A-Z]?)", request):
        allowed = re.findall(rf"(?:^|,){re.escape(resource)}=(\d+)\(", limits)
        if allowed and float(amount) * _MEGABYTES.get(unit, 1) > max(map(int, allowed)):
            return True
    return False


def _show(job: JobRef, *words: str) -> str:
    return call(["scontrol", *on_cluster(job), "show", *words]).stdout


def qos_of_partition(job: JobRef, partition: str) -> str:
    """Slurm's word for none is N/A. Empty if it gives no answer."""
    found = re.search(r"\sQoS=(\S+)", _show(job, "partition", partition))
    return found[1] if found else ""


def alone_exceeds_limit(job: JobRef, reason: str, partition: str) -> bool:
    """Where Slurm does not show the limit, the answer is no."""
    layout = "UserName:|,Account:|,QOS:|,tres-alloc:|"
    row = call(["squeue", *on_cluster(job), "-h", f"--jobs={job.id}", "-O", layout]).stdout
    if not (found := re.search(r"^(.*)\|(.*)\|(.*)\|(.*)\|", row, re.MULTILINE)):
        return False
    user, account, qos, request = map(str.strip, found.groups())
    if reason.startswith("Assoc"):
        records = _show(job, "assoc_mgr", "flags=assoc", f"users={user}", f"accounts={account}")
    else:
        records = _show(job, "assoc_mgr", "flags=qos", f"qos={qos},{qos_of_partition(job, partition)}")
    return exceeds(request, limit_behind(reason), records)
