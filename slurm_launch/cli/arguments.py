"""Read a command line against declared options."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from slurm_launch.core.options import Option, Options, Raw, Trait, opposite
from slurm_launch.core.outcome import UsageError

# The sections of --help. An option is in the first whose trait it has.
_SECTIONS = {
    Trait.COMMON: "common options",
    Trait.SBATCH: "resources, as for sbatch",
    Trait.SETUP: "installs and containers",
    Trait.NEEDS_PYTEST: "choosing and scheduling tests",
    Trait.LIMIT: "limits and retries",
}


class _Parser(argparse.ArgumentParser):
    """A parser whose complaints are usage errors."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def _formatter(prog: str) -> argparse.HelpFormatter:
    # With no width, argparse imports shutil to ask the terminal, on every rank.
    return argparse.HelpFormatter(prog, max_help_position=32, width=110)


def describe(option: Option[Any]) -> str:
    return option.help + (f" (default: {option.default})" if isinstance(option.default, str) else "")


def parse(
    name: str, words: Sequence[str], kinds: Sequence[type[Options]], operands: str = ""
) -> tuple[dict[str, Raw], list[str]]:
    """The options that were given, and the other words. COMMAND starts at `--` or at its first word."""
    usage = f"%(prog)s [OPTIONS] {operands}"
    parser = _Parser(f"slurm-launch {name}", usage, allow_abbrev=False, add_help=False, formatter_class=_formatter)
    sections = {trait: parser.add_argument_group(title) for trait, title in _SECTIONS.items()}
    others = parser.add_argument_group("other options")
    others.add_argument("-h", "--help", action="help", help="show this list")
    flags: dict[str, Option[Any]] = {}
    for option in (option for kind in kinds for option in kind.declared()):
        names = [*filter(None, [option.short]), f"--{option.key}"]
        flags |= dict.fromkeys(names, option)
        common: dict[str, Any] = {"dest": option.key, "default": argparse.SUPPRESS}
        section = next((group for trait, group in sections.items() if option.traits & trait), others)
        if option.metavar:
            action = "append" if option.repeats else "store"
            section.add_argument(*names, action=action, metavar=option.metavar, help=describe(option), **common)
        else:
            section.add_argument(*names, action="store_true", help=option.help, **common)
            section.add_argument(opposite(option.key), action="store_false", help=argparse.SUPPRESS, **common)
    ours, rest = _split(words, flags, "COMMAND" in operands)
    raw_options, unknown = parser.parse_known_args(ours)
    if unknown:
        import difflib

        flag = unknown[0].partition("=")[0]  # What follows may be a secret.
        nearest = difflib.get_close_matches(flag, flags, 1)
        parser.error(f"unknown option {flag}" + (f" (did you mean {nearest[0]}?)" if nearest else ""))
    if rest and not operands:
        parser.error(f"unexpected {rest[0]!r}")
    return vars(raw_options), rest


def _split(words: Sequence[str], flags: dict[str, Option[Any]], command: bool) -> tuple[list[str], list[str]]:
    """Also joins each flag to its value, since argparse refuses a value such as `--exclusive`."""
    ours: list[str] = []
    rest: list[str] = []
    remaining = iter(words)
    for word in remaining:
        if word == "--":
            rest += remaining
        elif not word.startswith("-"):
            rest += [word, *(remaining if command else ())]
        elif word in flags and flags[word].metavar:
            if (value := next(remaining, "--")) == "--":
                raise UsageError(f"{word} needs a value")
            ours.append(f"--{flags[word].key}={value}")
        else:
            ours.append(word)
    return ours, rest
