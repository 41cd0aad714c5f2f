"""Builds in one source tree take turns, and installs in an image add to it."""

import os
import threading
import time
import zipfile

import pytest

from slurm_launch.core.clock import Deadline
from slurm_launch.core.files import write_once
from slurm_launch.node.install import source_trees
from slurm_launch.node.install.source_trees import SourceTreeBusy, lock_source_trees, trees_built_by
from slurm_launch.rank.markers import Decision, MarkerDirectory


@pytest.mark.parametrize(
    ("script", "trees"),
    [
        ('pip install --target "$P/lib" .', ["."]),
        ("python -m pip install -e '.[test]'", ["."]),
        ("cd 'my lib' && pip3 install --no-deps $HERE", [".", "my lib"]),
        ("python setup.py install", ["."]),
        ("pip install -r ci/all.txt", ["."]),
        ("bash ci/install.sh", ["."]),
        ("pip install --find-links . pytest  # not .", []),
        ("pip install -r ci/plain.txt", []),
        ("cp -r . $P", []),
    ],
)
def test_which_commands_build_in_a_tree(tmp_path, monkeypatch, script, trees):
    monkeypatch.chdir(tmp_path)
    files = {
        "setup.py": "",
        "my lib/pyproject.toml": "",
        "ci/all.txt": "\ufeff-r own.txt\r\n-r all.txt\r\n",
        "ci/own.txt": "-e .",
        "ci/plain.txt": "pytest>=8\nnumpy==2.*",
        "ci/install.sh": "pip install .",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert trees_built_by(script, {"HERE": str(tmp_path)}) == [os.path.realpath(tree) for tree in trees]


def test_no_two_have_a_turn_at_once(tmp_path):
    inside, most = [], []

    def build():
        with lock_source_trees([str(tmp_path)], Deadline(60), lambda: None):
            inside.append(1)
            time.sleep(0.01)
            most.append(len(inside))
            inside.pop()

    threads = [threading.Thread(target=build) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert most == [1] * 8 and not os.listdir(tmp_path / ".slurm-launch/builds")


def test_a_live_holder_is_waited_for_and_a_dead_one_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(source_trees, "TICKET_STALE", 0.3)
    with lock_source_trees([str(tmp_path)], Deadline(1), lambda: None) as keep_alive:
        with pytest.raises(SourceTreeBusy), lock_source_trees([str(tmp_path)], Deadline(1), keep_alive):
            pass
        with lock_source_trees([str(tmp_path)], Deadline(60), lambda: None):
            assert len(os.listdir(tmp_path / ".slurm-launch/builds")) == 1


def test_hard_links_stay_within_one_directory(tmp_path, monkeypatch):
    """BeeGFS refuses any other."""
    links, link = [], os.link
    monkeypatch.setattr(os, "link", lambda *paths: links.append(set(map(os.path.dirname, paths))) or link(*paths))
    store = MarkerDirectory(str(tmp_path))
    assert store.claim_lead() and store.propose(Decision(0, "")) and write_once(tmp_path / "claim", b"")
    assert list(map(len, links)) == [1, 1, 1]


def test_requirements_in_an_image_add_to_its_virtual_environment_and_reach_its_pytest(local):
    """The product's own environment, which has pytest, stands for the image's."""
    with zipfile.ZipFile(local.dir / "added-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("added.py", "")
        wheel.writestr(
            "added-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: added\nVersion: 1\nRequires-Dist: pytest"
        )
        wheel.writestr("added-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")
        wheel.writestr("added-1.dist-info/RECORD", "")
    local.write("requirements.txt", "--no-index\n./added-1-py3-none-any.whl")
    local.write("test_it.py", "def test_both(): import added, mpi4py")
    words = ("exec", "--requirements=requirements.txt", "--install-attempts=1", "--", "pytest")
    assert "1 passed" in local.tool(*words, env={"APPTAINER_CONTAINER": "image.sif"}).output
