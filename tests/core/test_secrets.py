import pytest

from slurm_launch.core.outcome import Status
from slurm_launch.core.secrets import Secrets
from slurm_launch.rundir.events import Blame, Finding, Judged, Retried

VARIABLES = {
    "A": "1",
    "NCCL_DEBUG": "WARNING",
    "SUITE": "tests/unit",
    "DATA": "/shared/data",
    "PLAIN": "k3y.of+team",
    "DB_PASS": "abcd",
    "PEM": "line-one\nline-two",
}


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("pip -i https://ci:hunter2@host/x", "pip -i https://ci:****@host/x"),
        ("https://me@site.org:p@ss@host/x@y", "https://me@site.org:****@host/x@y"),
        ("git+https://ghp_abc@host/r.git@main", "git+https://****@host/r.git@main"),
        ("https://ghp_abc:x-oauth-basic@host", "https://****:x-oauth-basic@host"),
        (
            "redis://:pw@host http://host/f?a=1&private_token=t0k&b",
            "redis://:****@host http://host/f?a=1&private_token=****&b",
        ),
        (
            "http://host:80/a@b WARNING tests/unit/a.py 1 /shared/data/x.py",
            "http://host:80/a@b WARNING tests/unit/a.py 1 /shared/data/x.py",
        ),
        ("-pk3y.of+team 'abcd' 'line-one\\nline-two'", "-p**** '****' '****\\n****'"),
    ],
)
def test_what_is_hidden(text, shown):
    assert Secrets(VARIABLES.items()).hide(text) == shown


def test_an_event_keeps_its_ids_and_loses_its_secrets():
    def event(secret):
        return Retried(
            Judged("t[abcd]", Status.FAILED, summary=secret, findings=(Finding("a", secret),)), Blame.TEST, secret
        )

    assert Secrets(VARIABLES.items()).hide_in_record(event("abcd")) == event("****")


def test_a_log_keeps_its_length_and_all_but_its_credentials(tmp_path):
    (tmp_path / "log").write_bytes(b"\xff k3y.of+team abcd\nftp://a:\xc3\xa9@h")
    Secrets.credentials_among(VARIABLES.items()).hide_in_log(tmp_path / "log")
    assert (tmp_path / "log").read_bytes() == b"\xff k3y.of+team ****\nftp://a:**@h"
