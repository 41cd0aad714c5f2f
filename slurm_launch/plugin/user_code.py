"""Reads the user's code that ran before an import, to show that it cannot have changed what that import does.

Code reaches the rest of the process through the names that it imports. So it is harmless while it uses only those
of a short list. The source is read, and not the run, since another rank may take another branch.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

_HARMLESS = re.compile(
    r"(pytest|typing|dataclasses|enum|abc|collections|contextlib|functools|itertools|math|re|json|textwrap|pathlib"
    r"|os\.(environ|getenv|path|sep|pathsep|name|getcwd|getpid|cpu_count)|sys\.(path|platform|version_info|executable)"
    r"|logging\.getLogger|shutil\.which|unittest\.(TestCase|skip\w*)|time\.(time|sleep)|socket\.gethostname)(\.|$)"
)
_HARMFUL_BUILTINS = {"open", "exec", "eval", "__import__", "__builtins__", "setattr", "delattr"}
_HARMFUL_METHODS = {
    *("write_text", "write_bytes", "open", "touch", "mkdir", "unlink", "rename", "symlink_to", "chdir"),
    *("setLevel", "addHandler", "addFilter", "MonkeyPatch", "register_assert_rewrite"),
}
_EARLY_HOOK = re.compile(
    "pytest_(?!runtest|pyfunc|fixture|collection_(modifyitems|finish)|sessionfinish|terminal_summary|unconfigure)"
)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class UserCode:
    """What some modules may have done so far."""

    def __init__(self) -> None:
        self.harmless = True
        self.variables_set: set[str] = set()
        self.strings: set[str] = set()  # Among them are the variables that it reads.

    def read(self, path: str, last_line: float, hooks: bool) -> None:
        """Add a module's statements up to `last_line`, and with `hooks` the hooks that can precede an import."""
        try:
            with open(path, "rb") as file:
                tree = ast.parse(file.read())
        except (OSError, SyntaxError, ValueError):  # Such as an extension module.
            self.harmless = False
            return
        statements = list(_statements_in(tree))
        imported = _imported_names(statements)
        for node in _may_have_run(tree, statements, last_line, hooks):
            if _is_harmful(node, imported, last_line):
                self.harmless = False
            self.variables_set.update(_variables_set(node, imported))
            self.strings.update(_strings([node]))


def _statements_in(node: ast.AST) -> Iterator[ast.AST]:
    """At any depth."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield child
            yield from _statements_in(child)


def _imported_names(statements: list[ast.AST]) -> dict[str, str]:
    names = {}
    for node in statements:
        if isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                names[alias.asname or package] = alias.name if alias.asname else package
        elif isinstance(node, ast.ImportFrom):
            source = "." * node.level + (node.module or "")
            names.update({alias.asname or alias.name: f"{source}.{alias.name}" for alias in node.names})
    return names


def _may_have_run(tree: ast.Module, statements: list[ast.AST], last_line: float, hooks: bool) -> Iterator[ast.AST]:
    """The body of a function counts once its name is used. A dotted name comes whole."""
    unused: dict[str, list[ast.AST]] = {}
    for node in statements:
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            unused.setdefault(node.name, []).extend(_function_bodies(node))
    pending: list[tuple[ast.AST, float]] = [(tree, last_line)]
    if hooks:
        pending += [(ast.Name(name), last_line) for name in unused if _EARLY_HOOK.match(name)]
    while pending:
        node, limit = pending.pop()
        if getattr(node, "lineno", 0) > limit:
            continue
        yield node
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, _FUNCTIONS):
            children = [*node.decorator_list, *node.args.defaults, *filter(None, node.args.kw_defaults)]
        elif dotted := _dotted(node):
            children = []
            pending += [(statement, float("inf")) for statement in unused.pop(dotted[0], ())]
        pending += [(child, limit) for child in children]


def _function_bodies(definition: ast.AST) -> list[ast.stmt]:
    inside = (definition, *_statements_in(definition))
    return [statement for node in inside if isinstance(node, _FUNCTIONS) for statement in node.body]


def _dotted(node: ast.AST) -> list[str]:
    """The parts of `a.b.c`. Empty for any other expression."""
    if isinstance(node, ast.Attribute) and (start := _dotted(node.value)):
        return [*start, node.attr]
    return [node.id] if isinstance(node, ast.Name) else []


def _full_name(node: ast.AST, imported: dict[str, str]) -> str:
    first, *rest = _dotted(node) or [""]
    return ".".join([imported[first], *rest]) if first in imported else ""


def _is_harmful(node: ast.AST, imported: dict[str, str], last_line: float) -> bool:
    name = _full_name(node, imported)
    if name == "pytest.importorskip":  # It hands out a module, under a name that no import statement shows.
        return getattr(node, "lineno", 0) != last_line
    if name:
        assigned = not isinstance(getattr(node, "ctx", None), ast.Load)
        return assigned or not _HARMLESS.match(name) or not _HARMFUL_METHODS.isdisjoint(name.split("."))
    if isinstance(node, ast.Attribute):
        return node.attr in _HARMFUL_METHODS
    if isinstance(node, ast.ImportFrom):
        return node.names[0].name == "*" and getattr(node, "lineno", 0) != last_line
    return isinstance(node, ast.Name) and node.id in _HARMFUL_BUILTINS


def _variables_set(node: ast.AST, imported: dict[str, str]) -> list[str]:
    if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
        return _strings([node.slice]) if _full_name(node.value, imported) == "os.environ" else []
    if isinstance(node, ast.Call):
        called = _full_name(node.func, imported)
        if called in ("os.environ.setdefault", "os.environ.pop"):
            return _strings(node.args[:1])
        if called == "os.environ.update":
            keys = [key for argument in node.args for key in getattr(argument, "keys", ())]
            return _strings(keys) + [keyword.arg for keyword in node.keywords if keyword.arg]
    return []


def _strings(nodes: list[ast.AST] | list[ast.expr]) -> list[str]:
    return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
