"""The pytest plugin: tells the supervisor what this rank's pytest does, and does as it says.

This package is staged alone, as `_slurm_launch_plugin`, and imports nothing else of ours. It runs
under the Python of the tests, and needs Python 3.9 and pytest 7.
"""

from __future__ import annotations

import json
import os

import pytest

from .channel import Channel, CurrentTry, HookWrapper, RankSpec
from .collection import CollectedItems
from .loop import RunLoop
from .stacks import StackFile
from .takeover import Takeover
from .tracebacks import plain_traceback

_SPEC = "SLURM_LAUNCH_PLUGIN"


def _leave_environment(config: pytest.Config, spec: RankSpec) -> None:
    """So that a pytest which a test starts is an ordinary one. The next session here gets it back."""
    before = {name: os.environ.pop(name, "") for name in (_SPEC, "PYTEST_PLUGINS", "PYTHONPATH")}
    for name, separator, ours in (("PYTEST_PLUGINS", ",", __name__), ("PYTHONPATH", os.pathsep, spec.plugin)):
        if rest := separator.join(part for part in before[name].split(separator) if part != ours):
            os.environ[name] = rest
    config.add_cleanup(lambda: os.environ.update(before))


def _open_session(config: pytest.Config) -> Channel:
    spec = RankSpec(json.loads(os.environ[_SPEC]), int(os.environ["SLURM_LAUNCH_RANK"]))
    channel = Channel(spec.inbox)
    config.add_cleanup(channel.close)
    _leave_environment(config, spec)
    stack_file = StackFile(channel)
    current = CurrentTry()
    takeover = Takeover(config, channel, spec, current)
    collection = CollectedItems(channel)
    loop = RunLoop(channel, spec, current, takeover, collection, stack_file)
    for part in (stack_file, collection, loop):
        config.pluginmanager.register(part, f"slurm-launch-{type(part).__name__}")
    channel.send("SessionStarted", junit_path=takeover.junit_path)
    if spec.prestarted:
        channel.receive("Proceed")
    return channel


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> HookWrapper:
    """Connect before any conftest is imported, since one may call MPI_Init."""
    if _SPEC not in os.environ:
        yield
        return
    channel = _open_session(early_config)
    outcome = yield
    if outcome.excinfo and not isinstance(outcome.excinfo[1], pytest.UsageError):
        channel.send("Interrupted", text=plain_traceback(outcome.excinfo[1].__cause__ or outcome.excinfo[1]))
