"""Run a part of the plugin in a pytest of its own, with no supervisor."""

import json
import os
import subprocess
import sys
import textwrap

from tests import supplies


def torch_bin():
    return supplies.suite_with("torch==2.13.0", "numpy", "expecttest")


def start(directory, files, *words, bin=None, **env):
    for name, text in files.items():
        (directory / name).write_text(textwrap.dedent(text))
    argv = [bin / "python" if bin else sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *words]
    if not bin:
        env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # Those of this suite's own environment.
    env = {**os.environ, "PYTHONPATH": str(supplies.CHECKOUT), **env}
    return subprocess.Popen(argv, cwd=directory, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def output_of(process, expect=0):
    try:
        output = process.communicate(timeout=120)[0]
    finally:
        process.kill()
    assert process.returncode == expect, output
    return output


def answer_of(process):
    """What a conftest has printed as JSON, after `ANSWER`."""
    return json.loads(output_of(process).partition("ANSWER ")[2].splitlines()[0])
