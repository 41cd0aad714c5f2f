"""Switch off what the supervisor does once for all ranks, and give each rank its own of what they would share."""

from __future__ import annotations

import json
import os
import sys
import tempfile
from argparse import Namespace
from contextlib import suppress
from typing import Any

import pytest

from ..channel import Channel, HookWrapper, RankSpec
from .cache import take_over_cache, use_per_rank_cache

_XDIST = "pytest-xdist cannot run under slurm-launch, which hands out the tests itself. Add `-n 0`, and use --worlds."
_OWN_REPORTS = {"htmlpath": "--html", "json_report": "--json-report", "report_log": "--report-log"}


class OptionOverrides:
    """Reads and changes pytest's options before anything has acted on them."""

    def __init__(self, channel: Channel, spec: RankSpec) -> None:
        self._channel = channel
        self._spec = spec
        self.settings: dict[str, Any] = {}  # The protocol's `Settings`.

    def junit_path(self, option: Namespace) -> str:
        path = getattr(option, "xmlpath", None)
        return str(os.path.abspath(os.path.expanduser(os.path.expandvars(path)))) if path else ""

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> HookWrapper:
        option = config.option
        if getattr(option, "numprocesses", None) or getattr(option, "tx", None):
            self._channel.refuse(_XDIST)
        self.settings = self._read_settings(config)
        option.maxfail, option.xmlpath = 0, None
        option.basetemp = self._own_basetemp(option.basetemp)
        option.usepdb_cls = (f"{__name__.partition('.')[0]}.debugger", "RemotePdb")
        if hasattr(option, "fail_on_flaky"):
            option.fail_on_flaky = False
        if hasattr(option, "no_mpi_isolation"):  # pytest-isolate-mpi would start an mpiexec for each test.
            option.no_mpi_isolation = True
        if getattr(option, "randomly_seed", None) in ("default", None) and hasattr(option, "randomly_seed"):
            option.randomly_seed = self._spec.seed
        if str(getattr(option, "random_order_seed", "")).startswith("default:"):
            option.random_order_seed = f"default:{self._spec.seed}"
        yield

    def _read_settings(self, config: pytest.Config) -> dict[str, Any]:
        option = vars(config.option)
        cache = take_over_cache(config, self._channel, self._spec)
        verbosity = option.get("verbose", 0)
        least_duration = option.get("durations_min")
        if least_duration is None:  # Since pytest 8.4, -vv shows all only if --durations-min is not given.
            least_duration = 0.005 if verbosity < 2 else 0.0
        return {
            "maxfail": min(filter(None, (option["maxfail"], cache.get("stepwise"))), default=0),
            "collect_only": bool(option["collectonly"]),
            "continue_on_collection_errors": bool(option["continue_on_collection_errors"]),
            "uncaptured": option.get("capture", "no") in ("no", "tee-sys"),
            "pytest_split_active": bool(option.get("splits") or option.get("group")),
            "junit_path": self.junit_path(config.option),
            "junit_prefix": option.get("junitprefix") or "",
            "rootdir": str(config.rootpath),
            "python": sys.executable,
            "coverage": _take_over_coverage(config),
            "fail_on_flaky": bool(option.get("fail_on_flaky")),
            "verbosity": verbosity,
            "report_chars": "" if option.get("reportchars", "fE") == "fE" else option["reportchars"],
            "durations": option.get("durations"),
            "durations_min": least_duration,
            "warnings": not option.get("disable_warnings"),
            "per_rank_report_flags": [flag for name, flag in _OWN_REPORTS.items() if option.get(name)],
            "cache": cache,
        }

    def _own_basetemp(self, given: str | None) -> str:
        spec = self._spec
        if given:
            os.makedirs(given, exist_ok=True)
            name = f"{spec.step}-rank{spec.rank}" if spec.side_by_side else f"rank{spec.rank}"
            return os.path.join(os.path.abspath(given), name)
        with suppress(OSError):  # The node agent may not have made it yet.
            os.makedirs(os.path.dirname(spec.scratch), exist_ok=True)
        if spec.tmp_in_scratch:
            return spec.scratch
        # Shorter than pytest's own pytest-of-USER/pytest-N, since the path of a unix socket has a limit.
        root = os.environ.get("PYTEST_DEBUG_TEMPROOT") or tempfile.gettempdir()
        token = os.urandom(5).hex()
        basetemp = os.path.join(os.path.realpath(root), f"pytest-sl-{token}")
        with suppress(OSError):  # By this link, --artifacts and the sweep find it.
            os.symlink(basetemp, f"{spec.scratch}.{token}" if os.path.lexists(spec.scratch) else spec.scratch)
        return basetemp

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        config.addinivalue_line(
            "markers", "launch(ranks, slots, gpus, nodes, timeout, isolate, lock): how slurm-launch runs this test"
        )
        use_per_rank_cache(config, self._spec.rank)

    def after_collection(self, config: pytest.Config) -> None:
        # --sw has chosen the tests. It would now stop this rank alone at a failure.
        if stepwise := config.pluginmanager.get_plugin("stepwiseplugin"):
            config.pluginmanager.unregister(stepwise)
            if counted := getattr(stepwise, "cached_info", None):
                self.settings["cache"]["test_count"] = counted.last_test_count
        # Not through --hypothesis-seed, which would import Hypothesis for a suite that does not use it.
        hypothesis: Any = sys.modules.get("hypothesis.core")
        if hypothesis and hypothesis.global_force_seed is None:
            hypothesis.global_force_seed = self._spec.seed


def _take_over_coverage(config: pytest.Config) -> str:
    """pytest-cov's reports and threshold are for the combined data, in `combine`."""
    plugin: Any = config.pluginmanager.get_plugin("_cov")
    if not getattr(plugin, "cov_controller", None):
        return ""
    options = plugin.options
    reports = options.cov_report if isinstance(options.cov_report, dict) else dict.fromkeys(options.cov_report)
    wanted = json.dumps(
        {
            "reports": reports,
            "fail_under": options.cov_fail_under,
            "config": options.cov_config,
            "append": options.cov_append,
        }
    )
    options.cov_report.clear()
    options.cov_fail_under = None
    return wanted
