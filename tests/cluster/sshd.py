import os
import shutil
import signal
from pathlib import Path

import pytest

from tests import supplies
from tests.cluster.harness import USER, until
from tests.site import MPI_TUNING, Site


class Sshd:
    """A real sshd on the cluster's head."""

    def __init__(self, slurm):
        self.cluster = cluster = slurm.cluster
        self.home = slurm.dir
        keys = self.keys = cluster.root / f"ssh-{slurm.dir.name}"
        keys.mkdir()
        for name in ("host", "user"):
            supplies.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", keys / name)
        Path("/run/sshd").mkdir(exist_ok=True)
        settings = {
            "HostKey": keys / "host",
            "AuthorizedKeysFile": keys / "user.pub",
            "PidFile": "none",
            "StrictModes": "no",
            "UsePAM": "no",
            "ListenAddress": cluster.address("head"),
            "SetEnv": " ".join(f"{name}={slurm.env[name]}" for name in ("SLURM_CONF", "PATH", *MPI_TUNING)),
        }
        (keys / "sshd.conf").write_text("".join(f"{key} {value}\n" for key, value in settings.items()))
        (keys / "config").write_text(
            f"Host cluster\n HostName head\n User {USER}\n IdentityFile {keys}/user\n"
            f" StrictHostKeyChecking accept-new\n UserKnownHostsFile {keys}/known\n LogLevel ERROR\n"
        )
        cluster.check("head", "/usr/sbin/sshd", "-f", keys / "sshd.conf")
        until(lambda: self._daemons("listener"))

    def _daemons(self, word):
        return [pid for pid, command in self.cluster.processes("head").items() if "sshd" in command and word in command]

    def drop_connections(self):
        for pid in self._daemons(USER):
            os.kill(pid, signal.SIGKILL)

    def stop(self):
        for pid in self._daemons("listener"):
            os.kill(pid, signal.SIGTERM)
        until(lambda: not self._daemons("listener"))


@pytest.fixture
def sshd(slurm, needs):
    needs("ssh", "ssh-keygen")
    slurm.become_user()
    server = Sshd(slurm)
    yield server
    server.stop()


@pytest.fixture
def agent(slurm, sshd, tmp_path):
    """A CI agent. Its workspace is in the head's /tmp, which no node sees, and Slurm's commands fail there."""
    (tmp_path / "workspace").mkdir()
    site = Site(tmp_path / "workspace", slurm.bin, slurm.cluster)
    site.env["SLURM_CONF"] = "/no/slurm/here"
    site.write("../bin/ssh", f'#!/bin/sh\nexec {shutil.which("ssh")} -F {sshd.keys}/config "$@"')
    site.env["PATH"] = f"{tmp_path}/bin:{site.env['PATH']}"
    site.write("pyproject.toml", f'[tool.slurm-launch]\nssh-dir = "{sshd.home}/far side"\n')
    yield site
    site.close()
