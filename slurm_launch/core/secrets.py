"""Hide what may be seen only in a run's private/: the credentials in a URL, and the values of --env."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar, cast

T = TypeVar("T")
HIDDEN = "****"
# In each pattern, the last group is the secret. As for pip, a user's name that has no password is a token.
_IN_URL = (
    r'://([^/\s:@"?#]+)(?::|:x-oauth-basic)?@(?![^/\s"]*@)',
    r'://[^/\s:"?#]*:([^/\s"]+)@',
    r"""[?&](?i:[\w-]{0,20}(?:token|password|secret|key|signature))=([^\s&"']+)""",
)
_CREDENTIAL = re.compile(r"(?i)token|secret|passw|credential|(?<![a-z])(?:(?:api)?key|pass|pwd|pat|auth)(?![a-z])")
# Hiding these would garble every traceback: short words such as WARNING or float32, numbers, and paths.
_TRIVIAL = re.compile(
    r".{0,5}|[a-z]{1,8}|[A-Z]{1,8}|b?float\d+|\d{1,7}([.,:]\d{1,5})*|(:?/[\w.@-]+)+/?|[a-z_.]+/[a-z\d_./-]*"
)
_TRIVIAL_CREDENTIAL = re.compile(r"(?i).{0,3}|true|false|none")
# The fields by which a record is found, or names a file. They must stay as they are.
_IDENTIFIERS = re.compile(
    r"tests?|added|withdrawn|step|role|nodes?|dead_nodes|hosts|names|cut_from|(\w+_)?(id|file|path|directory)|rootdir"
)


class Secrets:
    """The secrets of one run."""

    def __init__(self, variables: Iterable[tuple[str, str]] = ()) -> None:
        values = set()
        for name, value in variables:
            trivial = _TRIVIAL_CREDENTIAL if _CREDENTIAL.search(name) else _TRIVIAL
            # Line by line, since a key may be shown indented, or with its line breaks escaped.
            values |= {line for line in map(str.strip, value.splitlines()) if not trivial.fullmatch(line)}
        literals = (f"({re.escape(value)})" for value in sorted(values, key=len, reverse=True))
        self._pattern = re.compile("|".join([*_IN_URL, *literals]))

    @classmethod
    def credentials_among(cls, variables: Iterable[tuple[str, str]]) -> "Secrets":
        """For what the user's own commands print, where a variable that is no key or token is meant to be seen."""
        return cls((name, value) for name, value in variables if _CREDENTIAL.search(name))

    def hide(self, text: str) -> str:
        return self._pattern.sub(lambda match: _replaced(match, HIDDEN), text)

    def hide_in_record(self, record: T) -> T:
        """In all the text of a named tuple, at any depth."""
        value: Any = record
        if type(value) is str:
            value = self.hide(value)
        elif hasattr(value, "_fields"):
            texts = (name for name in value._fields if not _IDENTIFIERS.fullmatch(name))
            value = value._replace(**{name: self.hide_in_record(getattr(value, name)) for name in texts})
        elif isinstance(value, tuple):
            value = tuple(map(self.hide_in_record, value))
        return cast(T, value)

    def hide_in_output(self, data: bytes) -> bytes:
        """The result is as long as `data`."""

        def starred(match: re.Match[str]) -> str:
            return _replaced(match, "*" * len(match[match.lastindex or 0].encode(errors="surrogateescape")))

        return self._pattern.sub(starred, data.decode(errors="surrogateescape")).encode(errors="surrogateescape")

    def hide_in_log(self, path: Path) -> None:
        """In place, because other clients may be reading it."""
        with open(path, "r+b") as log:
            while data := log.read(1 << 20) + log.readline(1 << 20):
                if (hidden := self.hide_in_output(data)) != data:
                    log.seek(-len(data), 1)
                    log.write(hidden)


def _replaced(match: re.Match[str], replacement: str) -> str:
    start, end = match.span(match.lastindex or 0)
    return match.string[match.start() : start] + replacement + match.string[end : match.end()]
