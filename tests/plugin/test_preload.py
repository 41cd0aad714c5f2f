"""Which imports a spare world may make ahead. Real pytests run a suite cold, and then warm."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from slurm_launch.plugin.user_code import UserCode
from tests.supplies import CHECKOUT

DRIVER = """
import json, os, sys
from slurm_launch.plugin.preload import ImportWatch, preload
def pytest_load_initial_conftests():
    global watch
    if "PRELOAD" in os.environ:
        preload(json.loads(os.environ["PRELOAD"]))
    watch = ImportWatch()
def pytest_collection_finish():
    with open("watched.json", "w") as file:
        json.dump(watch.finish(), file)
    assert sys.modules["importlib._bootstrap"]._find_and_load.__name__ == "_find_and_load"
"""
READS = "import os\nVALUE = os.environ.get('HEAVY_MODE')"
SETS = "import os\nos.environ['HEAVY_MODE'] = 'test'"
LISTS_GPUS = "import os\nVALUE = os.environ['CUDA_VISIBLE_DEVICES']"


@pytest.fixture
def session(tmp_path):
    """Writes files, runs pytest, and returns what its watch found, and its output. `site-packages` is installed."""

    def run(files, expect=0, **env):
        for name, text in {"site-packages/driver.py": DRIVER, "site-packages/first.py": "", **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))
        env |= {"PYTHONPATH": f"{tmp_path}/site-packages:{CHECKOUT}", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        argv = [sys.executable, "-m", "pytest", "-p", "driver", "test_it.py"]
        done = subprocess.run(argv, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True, timeout=120)
        assert done.returncode == expect, done.stdout + done.stderr
        return json.loads((tmp_path / "watched.json").read_text())[0], done.stdout

    return run


def suite(heavy, conftest="", check="True"):
    return {
        "site-packages/heavy.py": heavy,
        "conftest.py": f"import first\n{conftest}",
        "test_it.py": f"import heavy\ndef test_it(): assert {check}",
    }


COLD = {
    "reads a variable": suite(READS, SETS),
    "reads it in C": suite("import ctypes", "import os\nos.environ['MALLOC_TRACE'] = os.environ['TZDIR'] = ''"),
    "reads all": suite("import os\nVALUE = dict(os.environ)", "import os\nos.environ['A'.lower()] = ''"),
    "sets one that was read": suite(SETS, "import os\nSEEN = os.getenv('HEAVY_MODE')"),
    "calls MPI_Init": suite("from mpi4py import MPI"),
    "holds a port": suite("import socket\nheld = socket.create_server(('127.0.0.1', 0))"),
    "asks a program for GPUs": suite("import os\nos.system('true')"),
    "is shadowed": {**suite(""), "heavy.py": ""},
    "imports the user's": {**suite("import mine"), "mine.py": ""},
    "is rewritten": {**suite("import test_helper"), "site-packages/test_helper.py": ""},
    "was built from source": {
        **suite(""),
        "site-packages/heavy-1.dist-info/direct_url.json": '{"dir_info": {}}',
        "site-packages/heavy-1.dist-info/RECORD": "heavy.py,,",
    },
    "follows a setting": suite("import first", "def pytest_configure(): first.mode = 1"),
}


@pytest.mark.parametrize("doubt", COLD)
def test_the_list_ends_before_the_first_doubt(session, doubt):
    assert session(COLD[doubt])[0] == ["first"]


def test_a_spare_imports_past_an_unrelated_variable_and_lists_its_own_gpus(session):
    files = suite(LISTS_GPUS, SETS, "heavy.VALUE == __import__('os').environ['CUDA_VISIBLE_DEVICES']")
    names, _ = session(files, CUDA_VISIBLE_DEVICES="0")
    assert names == ["first", "heavy"]
    assert session(files, CUDA_VISIBLE_DEVICES="2,3", PRELOAD=json.dumps(names))[0] == []


def test_warnings_and_errors_of_an_import_are_those_of_a_cold_world(session):
    heavy = "import os, warnings\nwarnings.warn('old heavy', stacklevel=2)\nassert 'BROKEN' not in os.environ, 'no GPU'"
    names, output = session(suite(heavy))
    assert names == ["first", "heavy"] and "test_it.py:1: UserWarning: old heavy" in output
    assert "UserWarning: old heavy" in session({}, PRELOAD=json.dumps(names))[1]
    output = session({}, expect=2, PRELOAD=json.dumps(names), BROKEN="1")[1]
    assert "AssertionError: no GPU" in output and "preload.py" not in output


@pytest.mark.parametrize(
    ("source", "harmless"),
    [
        ("import os, sys, pathlib\nsys.path.insert(0, str(pathlib.Path(__file__).parent))", True),
        ("import pytest, torch\n@pytest.fixture\ndef seeded(): torch.manual_seed(1)", True),
        ("def pytest_addoption(parser): parser.addoption('--slow')", True),
        ("import torch\ndef pytest_runtest_setup(): torch.manual_seed(1)", True),
        ("import mpi4py\nmpi4py.rc.initialize = False", False),
        ("from matplotlib import use as choose\nchoose('agg')", False),
        ("import sys\nsys.modules['cupy'] = None", False),
        ("import os\ndef enter(): os.chdir('data')\ndef pytest_configure(): enter()", False),
        ("import random\nclass Seeds:\n    def __init__(self): random.seed(1)\nSeeds()", False),
        ("import pytest\npytest.register_assert_rewrite('heavy')", False),
        ("import pytest\njax = pytest.importorskip('jax')", False),
        ("import json\njson.dumps = None", False),
        ("from pathlib import Path\nPath('heavy.toml').write_text('')", False),
        ("from helpers import *", False),
        ("from .helpers import configure\nconfigure()", False),
    ],
)
def test_which_code_is_harmless(tmp_path, source, harmless):
    (tmp_path / "conftest.py").write_text(source)
    code = UserCode()
    code.read(str(tmp_path / "conftest.py"), float("inf"), hooks=True)
    assert code.harmless == harmless


def test_a_variable_counts_though_only_another_rank_sets_it(tmp_path):
    source = "from os import environ\nif environ.get('RANK'): environ['A'] = ''; environ.update({'B': ''}, C='')\n"
    (tmp_path / "conftest.py").write_text(source + "import heavy\nenviron['LATER'] = ''")
    code = UserCode()
    code.read(str(tmp_path / "conftest.py"), 3, hooks=False)
    assert code.harmless and code.variables_set == {"A", "B", "C"}
