"""--ssh: copy the working tree and the run to a machine that has Slurm, and bring the results back."""

import io
import json
import shutil
import tarfile
import tempfile
from pathlib import Path, PurePosixPath
from typing import IO

from slurm_launch.backends.sbatch import check_sbatch_path
from slurm_launch.client.display.console import Console
from slurm_launch.client.display.terminal import has_terminal
from slurm_launch.client.follow.endings import is_over
from slurm_launch.client.interrupts import Interrupts
from slurm_launch.client.ssh.connection import Abandoned, Remote, Ssh
from slurm_launch.client.submit.stage import launch_script
from slurm_launch.core.codec import encode
from slurm_launch.core.files import write_atomically
from slurm_launch.core.outcome import LaunchError, Outcome, UsageError
from slurm_launch.results.ledger import Ledger
from slurm_launch.rundir.paths import DEFAULT_PARENT, RunDir, read_record

MAX_TREE_BYTES = 20 << 30
MAX_TMP_BYTES = 1 << 30  # Of the shared_tmp_paths that failed tests have left.
_IDLE_PULSE = 60.0
_FIRST_CONTACT = 5.0  # A host that has never answered is more likely misspelt than restarting.
_NEVER_COPIED = (".git", ".hg", DEFAULT_PARENT, "__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".tox")
_LOOK = """
import json
if sys.version_info < (3, 11):
    sys.stderr.write("Python %d.%d is too old" % sys.version_info[:2]); sys.exit(126)
parent = os.path.realpath(os.path.expanduser(sys.argv[1]))
os.makedirs(parent, exist_ok=True)
print(json.dumps([parent, sys.executable]))
"""
_UNPACK = """
import shutil, tarfile
home = sys.argv[1]
if not os.path.isdir(home):
    partial = "%s.partial-%d" % (home, os.getpid())
    os.mkdir(partial, 0o700)
    try:
        with tarfile.open(fileobj=sys.stdin.buffer, mode="r|gz") as archive:
            archive.extraction_filter = lambda member, path: member
            archive.extractall(partial)
        if not os.path.isfile(partial + "/run/run.json"):
            sys.exit("the copy was cut short")
        os.rename(partial, home)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
"""
_PACK = """
import tarfile
run, room = sys.argv[1] + "/run", int(sys.argv[2])
def within_limit(member):
    global room
    needed = os.R_OK | os.X_OK if member.isdir() else os.R_OK
    if member.size > room or not os.access(os.path.join(run, member.name), needed):
        return None
    room -= member.size
    return member
with tarfile.open(fileobj=sys.stdout.buffer, mode="w|gz") as archive:
    for name in set(os.listdir(run)) & {"attempts", "logs", "artifacts", "tmp"}:
        archive.add(os.path.join(run, name), name, filter=within_limit if name == "tmp" else None)
"""
_REMOVE = "import shutil; os.path.isdir(sys.argv[1]) and shutil.rmtree(sys.argv[1])"


def remote_of(run: RunDir) -> Remote | None:
    """Set from the upload until the results are back."""
    return read_record(Remote, run.remote_file)


def upload(run: RunDir, console: Console, interrupts: Interrupts) -> Remote:
    info, options = run.info(), run.spec().options
    ssh = Ssh(Remote(options.ssh or "", options.ssh_arg, options.python or "python3", ""), console, interrupts)
    try:
        with ssh.script(_LOOK, options.ssh_dir, timeout=_FIRST_CONTACT) as answer:
            parent, python = json.load(answer)
        ssh.remote = ssh.remote._replace(home=f"{parent}/{info.id}")
        check_sbatch_path(ssh.remote.home)
        with tempfile.TemporaryFile(buffering=0) as bundle:
            rewritten = {
                run.launch_script: launch_script(options.python, python),
                run.info_file: encode(info._replace(directory=f"{ssh.remote.home}/tree")),
            }
            _pack(bundle, run, rewritten)
            console.say(
                f"copying the working tree ({bundle.tell() / 1e6:.1f} MB) to {ssh.remote.host}:{ssh.remote.home}"
            )
            ssh.script(_UNPACK, ssh.remote.home, source=bundle).close()
    except Abandoned:
        raise LaunchError(Outcome.CANCELLED, "the run was cancelled") from None
    write_atomically(run.remote_file, encode(ssh.remote))
    return ssh.remote


def _pack(bundle: IO[bytes], run: RunDir, rewritten: dict[Path, bytes]) -> None:
    size = 0

    def wanted(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        nonlocal size
        top, _, name = member.name.partition("/")
        path = Path(name).absolute()
        if top == "tree" and name:
            # Other runs hold secrets, and a virtual environment works only where it was made.
            is_run = (path / "run.json").exists() and (path / "private").exists()
            if path.name in _NEVER_COPIED or is_run or (path / "pyvenv.cfg").exists():
                return None
        elif run.path / name in rewritten:
            return None
        if (size := size + member.size) > MAX_TREE_BYTES:
            raise UsageError(f"the working tree is larger than the limit of {MAX_TREE_BYTES >> 30} GB for --ssh")
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        return member

    with tarfile.open(fileobj=bundle, mode="w:gz", compresslevel=1) as archive:
        archive.add(".", "tree", filter=wanted)
        archive.add(run.path, "run", filter=wanted)
        for path, data in rewritten.items():
            member = tarfile.TarInfo(f"run/{path.relative_to(run.path)}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


class RemoteRun:
    """The near side of a run that is on the far side."""

    def __init__(self, run: RunDir, remote: Remote, console: Console, interrupts: Interrupts) -> None:
        self._run = run
        self._options = run.spec().options
        self._console = console
        self._interrupts = interrupts
        self._ssh = Ssh(remote, console, interrupts)
        self._home = remote.home
        self._far = RunDir(f"{remote.home}/run")

    def command(self, name: str, *words: str, after_cancel: float = 9.0, pulse: float | None = None) -> int:
        launcher = ["-I", "-X", "utf8", str(self._far.launcher), name, str(self._far.path), *words]
        code, errors = self._ssh.call(launcher, after_cancel=after_cancel, pulse=pulse)
        if errors and (code or self._options.verbose):
            self._console.line(errors)
        return code

    def outcome_of(self, name: str, *words: str) -> Outcome:
        """Run one of our commands on the far side."""
        try:
            code = self.command(name, *words)
        except Abandoned:
            return Outcome.CANCELLED
        # A shell or a signal may have given a status that is none of ours.
        return next((outcome for outcome in Outcome if outcome.value == code), Outcome.INFRASTRUCTURE)

    def follow(self) -> Ledger:
        """Following is safe to repeat: the far side's run directory knows its job."""
        words = ["terminal"] if has_terminal() else []
        pulse = self._options.lease / 8 if self._options.lease else None
        if words:
            pulse = pulse or _IDLE_PULSE
        try:
            try:
                code = self.command("_follow", *words, after_cancel=0, pulse=pulse)
            except Abandoned:
                code = self.command("cancel", "--quiet")
            return self._bring_back(code)
        except Abandoned:
            raise LaunchError(
                Outcome.CANCELLED, f"{self._ssh.remote.host} did not confirm the cancel; `cancel` the run again"
            ) from None

    def _bring_back(self, code: int) -> Ledger:
        run, answer = self._run, self._ssh.script(_PACK, self._home, str(MAX_TMP_BYTES))
        with answer, tarfile.open(fileobj=answer, mode="r|gz") as archive:
            for member in archive:
                name = PurePosixPath(member.name)
                content = member.isfile() and archive.extractfile(member)
                if content and not name.is_absolute() and ".." not in name.parts:
                    (run.path / name).parent.mkdir(parents=True, exist_ok=True)
                    with open(run.path / name, "wb") as target:
                        shutil.copyfileobj(content, target)
        ledger = Ledger(run)
        ledger.read()
        if not is_over(ledger):
            outcome = Outcome.USAGE_ERROR if code == Outcome.USAGE_ERROR.value else Outcome.INFRASTRUCTURE
            raise LaunchError(
                outcome, f"the client on {self._ssh.remote.host} ended with status {code} before the run did"
            )
        ledger.localise_paths(f"{self._home}/tree/")
        return ledger

    def clean_up(self) -> None:
        self._run.remote_file.unlink(missing_ok=True)
        try:
            self._ssh.script(_REMOVE, self._home, timeout=0).close()
        except (LaunchError, Abandoned):
            self._console.say(f"warning: could not remove {self._home} on {self._ssh.remote.host}")
