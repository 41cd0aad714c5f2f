"""What pytest and its plugins would do on each rank, and is done once for the whole run instead."""

from __future__ import annotations

import os
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

from ..channel import Channel, CurrentTry, RankSpec, clip, real
from .other_plugins import OtherPlugins
from .overrides import OptionOverrides

_MAX_WARNINGS = 200


class Takeover:
    """All that the rest of the plugin knows of this package."""

    def __init__(self, config: pytest.Config, channel: Channel, spec: RankSpec, current: CurrentTry) -> None:
        """Made before any conftest is imported."""
        self._channel = channel
        self._spec = spec
        self._current = current
        self._warnings: set[str] = set()
        self._overrides = OptionOverrides(channel, spec)
        self.junit_path = self._overrides.junit_path(config.known_args_namespace)
        for part in (self._overrides, self):
            config.pluginmanager.register(part, f"slurm-launch-{type(part).__name__}")

    def after_collection(self, config: pytest.Config) -> None:
        self._overrides.after_collection(config)
        self._others = OtherPlugins(config)

    @property
    def settings(self) -> dict[str, Any]:
        """The protocol's `Settings`."""
        return {"timeout": self._others.default_timeout, **self._overrides.settings}

    def describe(self, item: pytest.Item) -> dict[str, Any]:
        """Fields of the protocol's `Item`."""
        return self._others.describe(item)

    def forbids_rerun(self, item: pytest.Item, error: BaseException | None) -> bool:
        return self._others.forbids_rerun(item, error)

    def before_test(self, item: pytest.Item) -> None:
        """Another job's epilog may have emptied /tmp."""
        if basetemp := getattr(getattr(item.config, "_tmp_path_factory", None), "_basetemp", None):
            with suppress(OSError):
                real.mkdir(str(basetemp), 0o700)

    def after_test(self, item: pytest.Item) -> None:
        """The test is torn down, and the supervisor has yet to hear of it."""

    def after_last_test(self, session: pytest.Session) -> None:
        """All fixtures are torn down. The world may be killed as soon as this returns."""

    @pytest.fixture
    def shared_tmp_path(self) -> Path:
        """One new directory for all ranks of this test, on the shared filesystem. It is kept if the test fails."""
        name = re.sub(r"\W", "_", self._current.test.rpartition("::")[2])[:30]
        self._current.shared_tmp = f"{name}-{self._spec.step}-{self._current.position}"
        path = os.path.join(self._spec.shared_tmp, self._current.shared_tmp)
        for directory in (self._spec.shared_tmp, path):
            with suppress(FileExistsError):  # Every rank makes it, since NFS may have cached that it is missing.
                real.mkdir(directory)
        return Path(path)

    @pytest.fixture
    def mpi_tmp_path(self, shared_tmp_path: Path) -> Path:
        """That of pytest-mpi and pytest-isolate-mpi is rank 0's tmp_path, which other nodes cannot see."""
        return shared_tmp_path

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage) -> None:
        seen = warning_message
        text = clip(f"{seen.filename}:{seen.lineno}: {seen.category.__name__}: {seen.message}", 2000)
        text = re.sub(r"^.*/site-packages/", "", text, count=1)  # Each node has its own install.
        if text not in self._warnings and len(self._warnings) < _MAX_WARNINGS:
            self._warnings.add(text)
            self._channel.send("WarningSeen", text=text, test=self._current.test)
