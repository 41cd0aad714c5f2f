"""What an install reads and writes in the shared tree: builds take turns, and a kept install follows its inputs."""

import os
import threading
import time

import pytest

from slurm_launch.core.clock import Deadline
from slurm_launch.core.files import write_once
from slurm_launch.core.options import EntryOptions
from slurm_launch.node.install import source_trees
from slurm_launch.node.install.inputs import digest_of_inputs
from slurm_launch.node.install.recipe import Recipe
from slurm_launch.node.install.source_trees import NoTurn, Turn
from slurm_launch.rank.barrier import Decision, MarkerDirectory
from tests.cluster.harness import until

FILES = {
    "setup.py": "",
    "Makefile": "install:\n\tcc src/solver.c",
    "src/solver.c": "",
    "my lib/pyproject.toml": "",
    "my lib/lib.py": "",
    "wheels/a-1.whl": "",
    "ci/all.txt": "\ufeff-r own.txt\r\n-r all.txt\r\n",
    "ci/own.txt": "-e .",
    "ci/plain.txt": "--find-links=wheels\npytest>=8\nnumpy==${NUMPY}\n-r nested/more.txt",
    "ci/nested/more.txt": "--constraint pins.txt\nlib @ file:wheels/a-1.whl",
    "ci/nested/pins.txt": "",
    "ci/install.sh": "pip install .",
    "ci/deps.sh": '#!/bin/bash\nset -e\n. "$(dirname "$0")/common.sh"',
    "ci/common.sh": "",
    "ci/wheels.sh": "#!/bin/sh\npip install -r ci/plain.txt 2>&1",
    "installs": "",
}


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("slurm_launch.node.install.inputs._PIP_CONFIGS", ())  # This machine's have no say.
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


@pytest.mark.parametrize(
    ("script", "may_build"),
    [
        ('pip install --target "$SLURM_LAUNCH_PREFIX/lib" .', True),
        ("python -m pip install -e '.[test]'", True),
        ("cd 'my lib' && pip3 install --no-deps $HERE", True),
        ("pip install $UNKNOWN", True),
        ("pip install --target lib pytest", True),
        ("pip install -r ci/all.txt", True),
        ("bash ci/install.sh", True),
        ("make install", True),
        ("echo $(cmake --build .)", True),
        ("mkdir build", True),
        ("python build.py", True),
        ("pip install --find-links . pytest  # not .", False),
        ("PIP_NO_INDEX=1 python3 -m pip install -r ci/plain.txt", False),
        ("ci/wheels.sh", False),
        ('cp -r . "$SLURM_LAUNCH_PREFIX"', False),
        ('if [ $(hostname) = n1 ]; then setsid sleep 9 & echo "late" >> seen; fi', False),
    ],
)
def test_which_commands_may_build(tree, script, may_build):
    assert Recipe(script, {"HERE": str(tree)}).may_build == may_build


@pytest.mark.parametrize(
    ("raw_options", "followed", "ignored"),
    [
        (
            {"requirements": "ci/plain.txt"},
            ["ci/nested/more.txt", "ci/nested/pins.txt", "wheels/new.whl"],
            ["setup.py"],
        ),
        (
            {"requirements": "ci/all.txt"},
            ["src/solver.c", "src/build/x.py"],
            ["build/lib.py", "slurm-7.out", "a.egg-info/x"],
        ),
        ({"install": ["pip install './my lib[test]'"]}, ["my lib/lib.py"], ["src/solver.c"]),
        ({"install": ["pip install wheels/*.whl"]}, ["wheels/a-1.whl", "wheels/a-2.whl"], ["wheels/notes"]),
        ({"install": ["cd ci && ./deps.sh >> ../installs"]}, ["ci/common.sh"], ["installs", "setup.py"]),
        ({"install": ["bash ci/deps.sh | tee -a installs"]}, ["ci/common.sh"], ["installs", "ci/own.txt"]),
        ({"install": ["make install"]}, ["Makefile", "src/solver.c"], ["setup.py"]),
        ({"source": "ci/deps.sh"}, ["ci/common.sh"], ["setup.py"]),
    ],
)
def test_a_kept_install_follows_what_it_names(tree, raw_options, followed, ignored):
    for name in [*followed, *ignored]:
        before = digest_of_inputs(EntryOptions(raw_options), {})
        (tree / name).parent.mkdir(exist_ok=True)
        with open(name, "a") as file:
            file.write("\n# edited")
        assert (digest_of_inputs(EntryOptions(raw_options), {}) != before) == (name in followed), name


def test_a_kept_install_follows_its_variables_but_no_credential_and_no_jobs(tree):
    def digest(**env):
        return digest_of_inputs(EntryOptions({"requirements": "ci/plain.txt", "install": ["echo $SLURM_JOB_ID"]}), env)

    assert len({digest(), digest(NUMPY="2"), digest(PIP_INDEX_URL="https://a"), digest(CFLAGS="-O3")}) == 4
    assert digest(SLURM_JOB_ID="7", OTHER="1", PIP_INDEX_URL="https://ci:new@a") == digest(
        PIP_INDEX_URL="https://ci:old@a"
    )


def test_another_checkout_shares_a_kept_install_unless_it_is_editable(tree, monkeypatch):
    def digests():
        return [digest_of_inputs(EntryOptions({"install": [f"pip install {what}"]}), {}) for what in (".", "-e .")]

    plain, editable = digests()
    monkeypatch.chdir(tree.rename(tree.with_name(f"{tree.name}-moved")))
    assert digests()[0] == plain and digests()[1] != editable
    monkeypatch.setattr(source_trees, "MOST_FILES", 3)
    assert digests() == ["", ""]


def take_turn(tree, seconds=60, install="same", while_waiting=lambda: None):
    turn = Turn({str(tree)}, install)
    try:
        turn.wait(Deadline(seconds), while_waiting)
    except NoTurn:
        turn.leave()
        raise
    return turn


@pytest.mark.parametrize("writes", [True, False])
def test_no_two_have_a_turn_at_once_until_one_has_written_nothing(tmp_path, writes):
    queue, inside, most = tmp_path / ".slurm-launch/builds", [], []
    together = threading.Barrier(1 if writes else 3, timeout=30)

    def build(turn):
        inside.append(turn)
        if writes:
            time.sleep(0.02)  # Past a tick of the filesystem's clock.
            (tmp_path / "build").mkdir()
            (tmp_path / "build").rmdir()
        if turn is not first:
            together.wait()
            most.append(len(inside))
            together.wait()
        inside.remove(turn)
        turn.finish()

    first, waiting = take_turn(tmp_path), set()
    threads = [
        threading.Thread(target=lambda n=n: build(take_turn(tmp_path, while_waiting=lambda: waiting.add(n))))
        for n in range(3)
    ]
    for thread in threads:
        thread.start()
    until(lambda: len(waiting) == 3)
    build(first)
    for thread in threads:
        thread.join()
    assert most == [1 if writes else 3] * 3 and not os.listdir(queue)


def test_a_live_holder_is_waited_for_and_a_silent_one_loses_its_turn(tmp_path, monkeypatch):
    monkeypatch.setattr(source_trees, "TICKET_STALE", 0.3)
    holder = take_turn(tmp_path)
    with pytest.raises(NoTurn, match="for other builds"):
        take_turn(tmp_path, 1, while_waiting=holder.keep_alive)
    take_turn(tmp_path)
    with pytest.raises(NoTurn, match="another job has taken its turn"):
        holder.keep_alive()


def test_hard_links_stay_within_one_directory(tmp_path, monkeypatch):
    """BeeGFS refuses any other."""
    links, link = [], os.link
    monkeypatch.setattr(os, "link", lambda *paths: links.append(set(map(os.path.dirname, paths))) or link(*paths))
    store = MarkerDirectory(str(tmp_path))
    assert store.claim_lead() and store.propose(Decision(0, "")) and write_once(tmp_path / "claim", b"")
    assert list(map(len, links)) == [1, 1, 1]
