"""Which tests build on earlier ones: through pytest-dependency, or through state that they share."""

from __future__ import annotations

import ast
import functools
import inspect
import opcode
import re
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import pytest

from .shapes import class_of, fixtures_of, spawns_its_methods

_CONTAINERS = (list, dict, set, deque, SimpleNamespace)
_MUTATORS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "pop", "remove", "clear"}
_STORES = {"STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"}
_CONTAINER_NAMES = "dict|list|set|deque|defaultdict|OrderedDict|Counter|SimpleNamespace|Namespace"
_EMPTY = rf"\[\]|\{{\}}|(\w+\.)*({_CONTAINER_NAMES})\((list|dict|set|int)?\)"
_SCOPES: dict[str, Any] = {
    "session": pytest.Session,
    "package": pytest.Package,
    "module": pytest.Module,
    "class": pytest.Class,
}
_FRAMEWORKS = ("builtins", "unittest", "_pytest", "torch")


def needs_of(items: list[pytest.Item]) -> dict[int, list[int]]:
    """By position in `items`, the earlier tests that a test directly builds on."""
    needs: defaultdict[int, set[int]] = defaultdict(set)
    for position, earlier in (*_declared_needs(items), *_needs_by_state(items)):
        needs[position].add(earlier)
    return {position: sorted(earlier) for position, earlier in needs.items()}


def assume(item: pytest.Item, outcome: str) -> None:
    """Make pytest-dependency believe that this test has passed, or failed, in this process."""
    for scope, name in _dependency_names(item).items():
        manager = sys.modules["pytest_dependency"].DependencyManager.getManager(item, scope)
        for phase in ("setup", "call", "teardown"):
            manager.addResult(item, name, SimpleNamespace(when=phase, outcome=outcome))


def _scope_node(item: pytest.Item, scope: str) -> object:
    return item.getparent(_SCOPES[scope]) if scope in _SCOPES else None


def _dependency_names(item: pytest.Item) -> dict[str, str]:
    """What pytest-dependency calls this test in each scope. Empty if it keeps no record of it."""
    if not hasattr(item.config.option, "ignore_unknown_dependency"):
        return {}
    mark = item.get_closest_marker("dependency")
    if not (mark or sys.modules["pytest_dependency"]._automark):
        return {}
    given = mark and mark.kwargs.get("name")
    parts_to_drop = {"session": 0, "package": 0, "module": 1, "class": 2}
    return {
        scope: str(given or item.nodeid.split("::", parts)[-1])
        for scope, parts in parts_to_drop.items()
        if _scope_node(item, scope)
    }


def _declared_needs(items: list[pytest.Item]) -> Iterator[tuple[int, int]]:
    if not (items and hasattr(items[0].config.option, "ignore_unknown_dependency")):
        return
    named: dict[tuple[object, str], int] = {}
    unclaimed: defaultdict[object, list[int]] = defaultdict(list)  # By scope: since the last test that needed all.
    for position, item in enumerate(items):
        mark = item.get_closest_marker("dependency")
        wanted = [(mark.kwargs.get("scope", "module"), mark.kwargs.get("depends") or ())] if mark else []
        for function in (getattr(item, "function", None), *(fixture.func for fixture in fixtures_of(item))):
            if code := _code_of(function):
                wanted += _depends_calls(code)
        for scope, names in wanted:
            node = _scope_node(item, str(scope))
            if isinstance(names, (list, tuple, set)):
                yield from ((position, named[node, str(name)]) for name in names if (node, str(name)) in named)
            else:  # The names are worked out as the test runs, so any earlier test may be among them.
                yield from ((position, earlier) for earlier in unclaimed[node] if earlier != position)
                unclaimed[node] = [position]
        for scope, name in _dependency_names(item).items():
            node = _scope_node(item, scope)
            named[node, name] = position
            unclaimed[node].append(position)


@functools.cache
def _depends_calls(code: CodeType) -> list[tuple[object, object]]:
    """The scope and the names of each `depends(request, names, scope)`. The names are None unless they are literal."""
    calls: list[tuple[object, object]] = []
    for node in _nodes(code) if "depends" in _names(code) else ():
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == "depends":
            given: dict[str | None, ast.expr] = dict(zip(("request", "other", "scope"), node.args))
            given.update((keyword.arg, keyword.value) for keyword in node.keywords)
            scope = _literal(given.get("scope", ast.Constant("module")))
            calls.append((scope, _literal(given.get("other"))) if scope else ("session", None))
    return calls


def _literal(node: Any) -> object:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return None


def _needs_by_state(items: list[pytest.Item]) -> Iterator[tuple[int, int]]:
    """Each test needs the one before it that touched the same state."""
    tests = [
        (position, item) for position, item in enumerate(items) if isinstance(item, pytest.Function) and item.module
    ]
    by_module: defaultdict[ModuleType, list[pytest.Function]] = defaultdict(list)
    for _, item in tests:
        by_module[item.module].append(item)
    states = {module: _ModuleState(module, its_tests) for module, its_tests in by_module.items()}
    last: dict[Hashable, int] = {}
    for position, item in tests:
        for state in set(states[item.module].touched_by(item)):
            if state in last:
                yield position, last[state]
            last[state] = position


class _ModuleState:
    """The state that the tests of one module can leave for each other, as far as their source shows it."""

    def __init__(self, module: ModuleType, tests: list[pytest.Function]) -> None:
        self._module = module
        self._is_own = functools.cache(self._is_suites_module)
        self._globals = vars(module)
        self._holders = {name for name, value in self._globals.items() if self._holds_state(value)}
        self._helpers = self._functions(self._globals.items())
        self._stateful: dict[type, bool] = {}
        for cls in dict.fromkeys(filter(None, map(class_of, tests))):
            methods = self._functions(pair for base in reversed(cls.__mro__) for pair in vars(base).items())
            self._stateful[cls] = not spawns_its_methods(cls) and self._keeps_state(cls, methods)
        codes = set(filter(None, (_code_of(item.function) for item in tests)))
        reached = {code: self._with_helpers(code) for code in codes}
        everything = set().union(*reached.values())
        written = {name for code in everything for name in self._globals_written(code)}
        # What one helper alone touches is its private cache.
        users = Counter(name for code in (*everything, *codes) for name in _names(code) & written)
        shared = {name for name, count in users.items() if count > 1}
        self._touched = {code: {name for one in reached[code] for name in _names(one) & shared} for code in codes}

    def touched_by(self, item: pytest.Function) -> Iterator[Hashable]:
        cls = class_of(item)
        if cls and spawns_its_methods(cls):
            return
        if self._stateful.get(cls) or item.get_closest_marker("incremental"):
            yield item.parent
        if code := _code_of(item.function):
            yield from ((self._module, name) for name in self._touched[code])
        for fixture in fixtures_of(item):
            if fixture.scope == "function" or not self._is_own(getattr(fixture.func, "__module__", None)):
                continue
            if fixture.scope == "class":
                yield from [item.parent] if cls else []
            elif fixture.argname in item._fixtureinfo.argnames and _starts_empty(_code_of(fixture.func)):
                yield fixture, self._module if fixture.scope == "module" else None

    def _is_suites_module(self, name: object) -> bool:
        package = str(name).partition(".")[0]
        if package == self._module.__name__.partition(".")[0]:
            return True
        path = getattr(sys.modules.get(str(name)), "__file__", None) or ""
        return package not in _FRAMEWORKS and "-packages/" not in path

    def _holds_state(self, value: object) -> bool:
        kind = type(value)  # isinstance would ask a lazy proxy for its class, and so wake it.
        if issubclass(kind, type):
            return getattr(value, "__module__", None) == self._module.__name__
        return issubclass(kind, _CONTAINERS) or (kind is not ModuleType and self._is_own(kind.__module__))

    def _functions(self, members: Iterable[tuple[str, Any]]) -> dict[str, CodeType]:
        found = {}
        for name, member in members:
            function = member.__func__ if type(member) in (classmethod, staticmethod) else member
            if type(function) is FunctionType and self._is_own(function.__module__) and (code := _code_of(function)):
                found[name] = code
        return found

    def _with_helpers(self, test: CodeType) -> set[CodeType]:
        found = [test]
        for code in found:
            found += {self._helpers[name] for name in _names(code) if name in self._helpers}.difference(found)
        return set(found)

    def _keeps_state(self, cls: type, methods: dict[str, CodeType]) -> bool:
        if "setup_class" in methods or "setUpClass" in methods:
            return True
        holders = {name for base in cls.__mro__ for name, value in vars(base).items() if type(value) in _CONTAINERS}
        class_names = {base.__name__ for base in cls.__mro__}
        spellings = "|".join(map(re.escape, ("type(self)", "self.__class__", "request.cls", *class_names)))
        stored = rf"({spellings})\.|self\.({'|'.join(map(re.escape, holders))})[.\[]"
        clues = {"type", "__class__", "cls", *class_names, *holders}
        for code in methods.values():
            takes_class = code.co_varnames[:1] == ("cls",) and code.co_argcount
            for target in _targets(code) if takes_class or clues & _names(code) else ():
                if re.match(stored, target) or (takes_class and target.startswith("cls.")):
                    return True
        return False

    def _globals_written(self, code: CodeType) -> Iterator[str]:
        if "STORE_GLOBAL" in _opcodes(code):
            yield from (name for node in _nodes(code) if isinstance(node, ast.Global) for name in node.names)
        if self._holders & _names(code) or ("pytest" in _names(code) and "STORE_ATTR" in _opcodes(code)):
            for target in _targets(code):
                root, attribute, *_ = re.split(r"\W", target)
                if root == "pytest":  # Suites use the module as a namespace.
                    yield attribute
                elif root in self._holders and root not in code.co_varnames:
                    yield root


def _code_of(function: Any) -> CodeType | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code if isinstance(code, CodeType) else None


@functools.cache
def _names(code: CodeType) -> frozenset[str]:
    """The globals and attributes that it mentions. They decide whether its source is worth parsing."""
    return frozenset(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


@functools.cache
def _opcodes(code: CodeType) -> frozenset[str]:
    own = frozenset(opcode.opname[number] for number in set(code.co_code[::2]))
    return own.union(*(_opcodes(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _nodes(code: CodeType) -> list[ast.AST]:
    try:
        source = inspect.getsource(code)
        return list(ast.walk(ast.parse(f"if 1:\n{source}" if source[:1].isspace() else source)))
    except (OSError, SyntaxError, ValueError):
        return []


@functools.cache
def _targets(code: CodeType) -> list[str]:
    """What a function changes in place, as in `self.seen[key]`, `cls.count` and `results.append`."""
    if _STORES.isdisjoint(_opcodes(code)) and _names(code).isdisjoint({"setattr", *_MUTATORS}):
        return []
    targets = []
    for node in _nodes(code):
        if isinstance(node, (ast.Attribute, ast.Subscript)):
            if not isinstance(node.ctx, ast.Load) or getattr(node, "attr", "") in _MUTATORS:
                targets.append(ast.unparse(node))
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Attribute):
            targets.append(f"{ast.unparse(node.target)}.extend")
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") == "setattr" and node.args:
            targets.append(f"{ast.unparse(node.args[0])}.")
    return targets


@functools.cache
def _starts_empty(code: CodeType | None) -> bool:
    """Whether a fixture gives an empty container, which is of use only if tests fill it."""
    if code is None:
        return False
    nodes = _nodes(code)
    given = {ast.unparse(node.value) for node in nodes if isinstance(node, (ast.Return, ast.Yield)) and node.value}
    filled = {re.split(r"\W", target)[0] for target in _targets(code) if not target.endswith(".clear")}
    for node in nodes:
        if isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value:
            name = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
            if name in given - filled:
                given.add(ast.unparse(node.value))
    return any(re.fullmatch(_EMPTY, text) for text in given)
