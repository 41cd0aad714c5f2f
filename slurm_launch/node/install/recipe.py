"""Reads an install's commands: which files they name, and whether they may build. It is no shell, and only guesses.

A mistake must cost time and never truth. So a word that might be a path is one, and a program that is not known
to be harmless may build.
"""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from string import Template

_LARGEST_SCRIPT = 1 << 20
_PYTHON_PROJECT = ("setup.py", "setup.cfg", "pyproject.toml")
_MAKEFILES = ("Makefile", "makefile", "GNUmakefile")
_OTHER_PROJECT = (*_MAKEFILES, "CMakeLists.txt", "CMakeCache.txt", "meson.build", "configure", "Cargo.toml")
_KEYWORDS = ("if", "then", "else", "elif", "fi", "while", "until", "do", "done", "!", "{", "}", "exec", "setsid", "env")
_NEVER_BUILD = {
    *("[", "[[", "test", ":", "true", "false", "exit", "set", "export", "cd", "read", "echo", "printf", "sleep"),
    *("hostname", "date", "cat", "ls", "grep", "wc", "touch", "module"),
}
_WRITE_TO_LAST_WORD = {"cp", "ln", "mkdir", "chmod", "rsync"}
_NODE_LOCAL = re.compile(r"\$\{?SLURM_LAUNCH_PREFIX\b")
_PIP_INSTALL = re.compile(r"(\S*python[\d.]* -m |uv )?(/\S*/)?pip[\d.]* (-\S+ )*install ")
_PIP_DESTINATION = re.compile(r" (?:-t|--target|--prefix|--root|--src)[ =](\S+)")
_FIND_LINKS = ("-f", "--find-links", "find-links")


class Recipe:
    """A shell command, with the scripts and requirements files that it names, at any depth."""

    def __init__(self, script: str, env: Mapping[str, str]) -> None:
        self._script = script
        self._env = env
        self.texts = [script]
        self.files: set[str] = set()
        self.directories: set[str] = set()
        self.wheelhouses: set[str] = set()
        self._follow(script, [os.getcwd()])

    @property
    def projects(self) -> set[str]:
        """The directories among those named in which something can be built."""
        return {path for path in self.directories if _holds(path, _PYTHON_PROJECT + _OTHER_PROJECT)}

    @property
    def may_build(self) -> bool:
        return not all(self._only_reads(words, set()) for words in _commands(self._script))

    def _follow(self, text: str, bases: list[str]) -> None:
        with_spaces = [[match[2]] for match in re.finditer(r"""(["'])(.*?)\1""", text) if " " in match[2]]
        for words in [*with_spaces, *_commands(text)]:
            parts = [part for word in words for part in word.split("=") if part]
            if words[0] == ".":
                del parts[0]
            if "make" in words:
                parts += _MAKEFILES
            if words[0] == "tee":
                continue
            for before, word in zip(["", *parts], parts, strict=False):
                for path in self._paths(word, bases):
                    self._note(path, before, bases)

    def _note(self, path: str, before: str, bases: list[str]) -> None:
        if os.path.isdir(path):
            (self.wheelhouses if before in _FIND_LINKS else self.directories).add(path)
            if path not in bases:
                bases.append(path)  # After `cd` or `make -C`, names are relative to it.
        elif path not in self.files:
            self.files.add(path)
            if os.path.basename(path) == "setup.py":
                self.directories.add(os.path.dirname(path))
            elif text := _text_of(path):
                self.texts.append(text)
                self._follow(text, [*bases, os.path.dirname(path)])

    def _paths(self, word: str, bases: list[str]) -> set[str]:
        name = Template(word).safe_substitute(self._env)
        name = re.sub(r"^(.*@)?(git\+)?file:(//)?|^-[ercf](?=[./])|\[.*\]$", "", name)
        # What an unknown variable or a `$(dirname ...)` stands for is most often the script's own directory.
        name = os.path.expanduser(re.sub(r"^\$[\w{}]*/", "", name))
        if not name or "\0" in name or _NODE_LOCAL.match(word):
            return set()
        found = {os.path.join(base, name) for base in bases if os.path.exists(os.path.join(base, name))}
        if "*" in name and name.strip("*/"):
            found.update(os.path.join(base, path) for base in bases for path in glob.glob(name, root_dir=base))
        return set(map(os.path.realpath, found))

    def _only_reads(self, words: list[str], scripts: set[str]) -> bool:
        program, line = words[0], " ".join(words)
        if program in _NEVER_BUILD:
            return True
        if program in _WRITE_TO_LAST_WORD:
            return bool(_NODE_LOCAL.match(words[-1]))
        if _PIP_INSTALL.match(line):
            unknown = "$" in _NODE_LOCAL.sub("", Template(line).safe_substitute(self._env))
            builds = unknown or any(_holds(path, _PYTHON_PROJECT) for path in self.directories)
            return not builds and all(map(_NODE_LOCAL.match, _PIP_DESTINATION.findall(line)))
        if program in ("sh", "bash", "source", ".") and len(words) > 1:
            program = words[1]
        elif os.sep not in program:
            return False
        text = "" if program in scripts else _text_of(program)
        return bool(text) and all(self._only_reads(inner, {*scripts, program}) for inner in _commands(text))


def _commands(text: str) -> Iterator[list[str]]:
    """Each simple command's words, without quotes, comments, keywords and the files that output is sent to."""
    text = re.sub(r"(?m)(^|\s)#.*|\\\n", " ", text)
    while match := re.search(r"\$\(([^()]*)\)|`([^`]*)`", text):
        text = f"{text[: match.start()]}${text[match.end() :]}\n{match[1] or match[2] or ''}"
    text = re.sub(r"\d?>[>&]?\s*[^\s;&|()]+|[\"'<]", "", text)
    for command in re.split(r"[\n;&|()]", text):
        words = command.split()
        while words[1:] and (words[0] in _KEYWORDS or re.match(r"\w+=", words[0])):
            if (word := words.pop(0)) not in _KEYWORDS:
                yield ["export", word]
        if words and re.match(r"\w+=", words[0]):
            yield ["export", *words]
        elif words and words[0] not in _KEYWORDS:
            yield words


def _holds(directory: str, names: tuple[str, ...]) -> bool:
    return any(os.path.isfile(os.path.join(directory, name)) for name in names)


def _text_of(path: str) -> str:
    """Empty for all but a small text file. pip also reads UTF-16, which is what PowerShell writes."""
    with suppress(OSError, ValueError):
        if os.path.isfile(path) and 0 < os.path.getsize(path) < _LARGEST_SCRIPT:
            data = Path(path).read_bytes()
            text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig", "replace")
            return "" if "\0" in text else text.replace("\r\n", "\n")
    return ""
