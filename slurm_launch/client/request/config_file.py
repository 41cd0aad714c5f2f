"""Find the config, as pytest finds its own, and take our table out of it."""

import base64
import difflib
import os
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from slurm_launch.core.files import read_user_text
from slurm_launch.core.outcome import UsageError
from slurm_launch.core.run_options import RunOptions

Table = dict[str, Any]
INLINE = "base64:"
_KEYS = {"command", "roles", "profiles", *(option.key for option in RunOptions.declared())}
_INI_SECTION = re.compile(r"(?im)^\[(tool[:.])?slurm[-_]?launch\b")


class ConfigFile(NamedTuple):
    """A config, before its keys are checked."""

    name: str
    text: str
    table: Table
    directory: str = "."  # Where its paths and commands start.


def as_table(value: object, where: str) -> Table:
    if not isinstance(value, dict):
        raise UsageError(f"{where} must be a table")
    return dict(value)


def read_config(source: str) -> ConfigFile:
    """The value of --config."""
    if source.startswith(INLINE):
        try:
            data = base64.b64decode("".join(source.removeprefix(INLINE).split()), validate=True)
            name, text = "the inline config", data.decode("utf-8-sig")
        except ValueError:
            raise UsageError("--config base64:... is not base64 of UTF-8 text") from None
    else:
        name, text = source, read_user_text(source)
    document = _parse(name, text)
    if "tool" not in document and os.path.basename(name) != "pyproject.toml":
        return ConfigFile(name, text, document)
    if (table := _our_table(name, document)) is None:
        raise UsageError(f"{name} has no [tool.slurm-launch]")
    return ConfigFile(name, text, table)


def find_config() -> ConfigFile:
    """The nearest pyproject.toml that has our table, here or above."""
    for directory in (Path.cwd(), *Path.cwd().parents):
        name, text = _read_if_there(directory / "pyproject.toml")
        if "slurm" in text.lower() and (table := _our_table(name, _parse(name, text))) is not None:
            return ConfigFile(name, text, table, os.path.relpath(directory))
        for name, text in (_read_if_there(directory / name) for name in ("setup.cfg", "tox.ini", "pytest.ini")):
            if _INI_SECTION.search(text):
                raise UsageError(f"{name} is not read; move its settings to [tool.slurm-launch] in pyproject.toml")
    return ConfigFile("the config (there is none)", "", {})


def _read_if_there(path: Path) -> tuple[str, str]:
    """Any project's file may lie above, so only one that speaks of Slurm has to be sound."""
    name = os.path.relpath(path)
    if os.path.isfile(path) and os.access(path, os.R_OK) and b"slurm" in path.read_bytes().replace(b"\0", b"").lower():
        return name, read_user_text(name)
    return name, ""


def _parse(name: str, text: str) -> Table:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{name}: {error}") from None


def _our_table(name: str, document: Table) -> Table | None:
    if place := next(_misplaced(document, ()), None):
        raise UsageError(f"{name}: [{'.'.join(place)}] is not read; write [tool.slurm-launch]")
    if strays := _KEYS & document.keys():
        raise UsageError(f"{name}: {min(strays)} is not read there; put it under [tool.slurm-launch]")
    table = as_table(document.get("tool", {}), f"{name}: tool").get("slurm-launch")
    return None if table is None else as_table(table, f"{name}: tool.slurm-launch")


def _misplaced(table: Table, parent: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Tables that are meant to be ours. Another tool's list of dependencies may have our name too, but not our keys."""
    for key, value in table.items():
        place = (*parent, key)
        if isinstance(value, dict) and place != ("tool", "slurm-launch"):
            word = re.sub(r"^tool|[\W_]", "", key.lower())
            has_our_keys = value and {name.lower().replace("_", "-") for name in value} <= _KEYS
            if (word == "slurmlaunch" and len(place) <= 2) or (
                has_our_keys and difflib.get_close_matches(word, ["slurmlaunch"], cutoff=0.8)
            ):
                yield place
            yield from _misplaced(value, place)
