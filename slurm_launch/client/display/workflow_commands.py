"""Keep the runner of GitHub Actions from obeying what tests print."""

import json
import os


def under_github() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def bracket() -> tuple[str, str]:
    """The runner obeys nothing between these lines. No test can know the token, which lives only here."""
    token = os.urandom(16).hex()
    return f"::stop-commands::{token}", f"::{token}::"


def inert(text: str) -> str:
    """Lines that are safe to print. Harmless ones stay as they are, since a script may be reading them."""
    if not under_github():
        return text
    if "##[" not in text and not any(line.lstrip().startswith("::") for line in text.splitlines()):
        return text
    stop, resume = bracket()
    return f"{stop}\n{text}\n{resume}"


def inert_json(value: object) -> str:
    """One line that needs no bracket, which would keep it from being JSON."""
    return json.dumps(value).replace("##[", "##\\u005b")
