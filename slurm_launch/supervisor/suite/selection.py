"""From what pytest collected to what this run is to do: list, shard, waives and markers."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from slurm_launch.core.options import limit
from slurm_launch.core.outcome import UsageError
from slurm_launch.core.protocol import Item
from slurm_launch.core.testlist import Rule, Waive, targets_of
from slurm_launch.rundir.spec import Selection
from slurm_launch.supervisor.suite.shards import shard

_REPEAT_SUFFIX = re.compile(r" #\d+(?=$| \(session|\[ranks=)| \(session \d+\)$")
_SIZE_SUFFIX = re.compile(r"\[ranks=\d+\]$")


class Case(NamedTuple):
    """One test at one size."""

    id: str
    key: str  # Finds its item in any world's collection.
    node_id: str
    ranks: int = 0
    timeout: float | None = None  # None is the run's limit, and 0 is --test-timeout whatever pytest-timeout says.
    isolate: bool = False
    lock: str = ""
    waive: Rule | None = None
    skip: str = ""
    reruns: int | None = None  # None is --reruns.
    rerun_delay: float = 0.0
    seconds: float | None = None  # What it took in an earlier run.
    session: int = 0
    line: int = 0


class Marker(NamedTuple):
    """The arguments of @pytest.mark.launch."""

    sizes: tuple[int, ...] = ()
    timeout: float = 0.0
    isolate: bool = False
    lock: str = ""


def keys_of(items: Iterable[Item]) -> list[str]:
    """Node ids, made unique: pytest may collect one test twice."""
    seen: Counter[str] = Counter()
    keys = []
    for item in items:
        seen[item.id] += 1
        keys.append(item.id if seen[item.id] == 1 else f"{item.id} #{seen[item.id]}")
    return keys


class _Rules:
    """The rules of one list. They are indexed by target, so that the cost is tests plus rules, not their product."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self._found_targets: set[str] = set()
        self._fruitful_lines: set[str] = set()
        self._by_target: dict[str, list[Rule]] = {}
        self._by_file: dict[str, list[Rule]] = {}
        for rule in rules:
            self._by_target.setdefault(rule.target, []).append(rule)
            self._by_file.setdefault(rule.target.partition("::")[0], []).append(rule)

    def matching(self, item: Item, also: Iterable[str] = ()) -> list[Rule]:
        """The most specific first. `also` are more ids that name the item."""
        if not self._by_target:
            return []
        targets = sorted({*targets_of(item.id), *also}, key=len, reverse=True)
        named = [rule for target in targets for rule in self._by_target.get(target, ())]
        found = [rule for rule in named if rule.selects(item.id, item.marks, item.keywords)]
        if item.skip:  # A module that skipped itself stands for the tests in it, which are not collected.
            found += [rule for rule in self._by_file.get(item.id, ()) if rule.target != item.id]
        self._found_targets.update(rule.target for rule in named + found)
        self._fruitful_lines.update(rule.origin for rule in found)
        return found

    def unmatched(self) -> list[str]:
        """Lines for a message. One path of several may select nothing, as for pytest, but it must exist."""
        idle = [
            f"  {rule.origin}: {rule.target}"
            for rule in self._rules
            if rule.target not in self._found_targets or rule.origin not in self._fruitful_lines
        ]
        return [*idle[:20], f"  and {len(idle) - 20} more"] if len(idle) > 20 else idle


class _Choice(NamedTuple):
    """A collected test that is to run."""

    key: str
    rules: list[Rule]
    only_sizes: Sequence[str] = ()  # Ids with [ranks=N], where --only names some of its sizes.

    def includes(self, case: Case) -> bool:
        has_one_size = case.id == case.key
        return not self.only_sizes or has_one_size or _REPEAT_SUFFIX.sub("", case.id) in self.only_sizes


class Selector:
    """Applies the run's selection to each session's collection."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        only = [_REPEAT_SUFFIX.sub("", target) for target in selection.only]
        self._only = _Rules([Rule("--only", target) for target in only])
        self._only_sizes: dict[str, list[str]] = {}  # --only may name one size of a test.
        for target in filter(_SIZE_SUFFIX.search, only):
            self._only_sizes.setdefault(_SIZE_SUFFIX.sub("", target), []).append(target)
        self._listed = _Rules(selection.listed or ())
        self._waives = _Rules(selection.waives)
        self.cut_from = ""

    @property
    def needs_keywords(self) -> bool:
        return any(rule.keywords for rule in (*(self._selection.listed or ()), *self._selection.waives))

    def select(self, items: Sequence[Item], default_size: int, pool_size: int) -> list[Case]:
        choices = {}
        for item, key in zip(items, keys_of(items), strict=True):
            if choice := self._choice(item, key):
                choices[item] = choice
        chosen = list(choices)
        if self._selection.splits and not self._selection.only:
            chosen = self._shard(chosen)
        cases: list[Case] = []
        for item in chosen:
            choice = choices[item]
            cases += filter(choice.includes, self._cases(item, choice.key, choice.rules, default_size, pool_size))
        return cases

    def _choice(self, item: Item, key: str) -> _Choice | None:
        """None for a test that --only or the list leaves out. Every rule sees it, so that none is reported as idle."""
        listed = self._listed.matching(item)
        rules = self._waives.matching(item) + listed
        if not self._selection.only:
            return _Choice(key, rules) if listed or self._selection.listed is None else None
        sizes = self._only_sizes.get(item.id, [])
        named = self._only.matching(item, sizes)
        if not named:
            return None
        named_whole = len(named) > len(sizes)
        return _Choice(key, rules, () if named_whole else sizes)

    def _shard(self, items: list[Item]) -> list[Item]:
        import hashlib  # It loads OpenSSL, which a run with no shards can do without.

        selection = self._selection
        whole = [(item.id, item.label, selection.durations.get(item.id)) for item in items]
        self.cut_from = hashlib.sha256(ascii(whole).encode()).hexdigest()[:16]
        modules = [item for item in items if item.skip and selection.group == 1]
        tests = [item for item in items if not item.skip]
        return shard(tests, selection.durations, selection.splits, selection.group) + modules

    def _cases(self, item: Item, key: str, rules: Sequence[Rule], default_size: int, pool_size: int) -> list[Case]:
        try:
            marker = _read_marker(item.launch)
        except ValueError as error:
            raise UsageError(f"{item.id}: @pytest.mark.launch: {error}") from None
        sizes = marker.sizes or (item.ranks or max(default_size, min(item.min_ranks, pool_size)),)
        waive = next((rule for rule in rules if rule.waive), None)
        skip = item.skip
        if waive and waive.waive is Waive.SKIP:
            skip = waive.reason or "waived"
        seconds = self._selection.durations.get(item.id, self._selection.remembered.get(item.id))
        return [
            Case(
                f"{key}[ranks={size}]" if len(sizes) > 1 else key,
                key,
                item.id,
                size,
                timeout=next((rule.timeout for rule in rules if rule.timeout), marker.timeout or item.timeout),
                isolate=marker.isolate or item.isolate or any(rule.isolate for rule in rules),
                lock=marker.lock,
                waive=waive,
                skip=skip or (f"needs {size} ranks, and the run has {pool_size}" if size > pool_size else ""),
                reruns=item.reruns,
                rerun_delay=item.rerun_delay,
                seconds=None if seconds is None else seconds / len(sizes),
                line=item.line_number,
            )
            for size in sizes
        ]

    def check_all_found(self) -> None:
        if missing := (self._only if self._selection.only else self._listed).unmatched():
            raise UsageError("\n".join(["these match no test that the command collects:", *missing]))

    def idle_waives(self) -> str:
        idle = self._waives.unmatched()
        return "\n".join(["these waives match no test:", *idle]) if idle else ""


def _read_marker(text: str) -> Marker:
    if not text:
        return Marker()
    arguments = json.loads(text)
    ranks, timeout = arguments.pop("ranks", None), arguments.pop("timeout", None)
    isolate, lock = arguments.pop("isolate", False), arguments.pop("lock", None)
    if arguments:
        raise ValueError(f"takes ranks=, timeout=, isolate= and lock=, not {', '.join(arguments)}")
    if not (lock is None or (isinstance(lock, str) and lock)):
        raise ValueError(f"lock={lock!r} is not a name")
    marker = Marker((), 0.0 if timeout is None else limit(str(timeout)), bool(isolate), lock or "")
    if ranks is None:
        return marker
    sizes = ranks if isinstance(ranks, list) else [ranks]
    if not (sizes and all(type(size) is int and size > 0 for size in sizes)):
        raise ValueError(f"ranks={ranks!r} is not a number above zero, or a list of them")
    return marker._replace(sizes=tuple(dict.fromkeys(sizes)))
