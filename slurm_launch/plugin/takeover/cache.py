"""pytest's cache. Each rank has its own, but for the record of failures, which the supervisor keeps."""

from __future__ import annotations

import json
import os
from functools import cache
from typing import Any

import pytest

from ..channel import Channel, RankSpec

_SUPERVISORS = ("cache/lastfailed", "cache/nodeids", "cache/stepwise")
_READERS = ("lf", "failedfirst", "newfirst", "stepwise", "stepwise_skip", "stepwise_reset")


def cache_use(config: pytest.Config) -> dict[str, Any]:
    """The protocol's `Caching`."""
    option = vars(config.option)
    if "cacheclear" not in option:  # -p no:cacheprovider
        return {}
    directory = config.rootpath / os.path.expandvars(os.path.expanduser(config.getini("cache_dir")))
    stepwise = 0
    if option.get("stepwise_skip"):
        stepwise = 2
    elif option.get("stepwise") or option.get("stepwise_reset"):
        stepwise = 1
    use = {"directory": str(directory), "cleared": option["cacheclear"], "stepwise": stepwise}
    return {**use, "test_count": 0 if "stepwise_reset" in option else None}


def take_over_cache(config: pytest.Config, channel: Channel, spec: RankSpec) -> dict[str, Any]:
    """Call this before pytest configures itself, which is when it reads the cache. Returns `cache_use`."""
    use = cache_use(config)
    if not use:
        return use
    config.option.cacheclear = use["cleared"] and spec.first and spec.rank == 0
    get, put = pytest.Cache.get, pytest.Cache.set

    @cache
    def snapshot() -> dict[str, Any]:
        if not any(map(vars(config.option).get, _READERS)):
            return {}
        channel.send("CacheWanted", use=use)
        with open(channel.receive("CacheFile")["path"], "rb") as file:
            return dict(json.load(file))

    def get_ours(self: Any, key: str, default: Any) -> Any:
        if self._config is config and key in _SUPERVISORS:
            return snapshot().get(key, default)
        return get(self, key, default)

    def put_ours(self: Any, key: str, value: object) -> None:
        if not (self._config is config and key in _SUPERVISORS):
            put(self, key, value)

    def install(getter: object, setter: object) -> None:
        pytest.Cache.get, pytest.Cache.set = getter, setter  # type: ignore[method-assign,assignment]

    install(get_ours, put_ours)
    config.add_cleanup(lambda: install(get, put))
    return use


def use_per_rank_cache(config: pytest.Config, rank: int) -> None:
    """Call this after plugins have configured themselves, so that all ranks have read the same values."""
    own = getattr(config, "cache", None)
    if own and rank:
        own._cachedir = own._cachedir / "d" / f"rank{rank}"  # pytest has no public setter.
