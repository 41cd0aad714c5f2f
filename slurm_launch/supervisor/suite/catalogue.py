"""Which tests there are. A collection may depend on the world's size, on its GPUs, or on chance.

A session's first collection names tests of all sizes, but the tests of a size are those that a world of that size
collects while it sees all GPUs. Until one has, the first collection stands in for it.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from slurm_launch.core.names import plural
from slurm_launch.core.protocol import Collected, Item
from slurm_launch.rundir.spec import Selection
from slurm_launch.supervisor.suite.case import Case, Shaper
from slurm_launch.supervisor.suite.selection import Selector, Shard, keys_of


class Listing(NamedTuple):
    """What all ranks of one world have collected."""

    report: Collected  # Rank 0's.
    items: Sequence[Item]
    ranks: int
    narrow: bool = False  # The world sees fewer GPUs than a plain pytest would.
    errors: frozenset[str] = frozenset()  # What could not be collected.


class Change(NamedTuple):
    """What a listing does to the plan."""

    added: Sequence[Case] = ()
    withdrawn: Sequence[Case] = ()  # One with `skip` stays in the plan, and is skipped for that reason.
    relinked: Sequence[Case] = ()  # At their own size, these build on other tests.


def function_of(key: str) -> str:
    return key.partition("[")[0]


def pair_by_place(ours: Iterable[str], theirs: Iterable[str]) -> dict[str, str]:
    """Ids that differ between two collections, as drawn parameters do, are paired by their place in their function."""
    ours, theirs = dict.fromkeys(ours), dict.fromkeys(theirs)
    lacking: dict[str, tuple[list[str], list[str]]] = {}
    for side, (these, those) in enumerate(((ours, theirs), (theirs, ours))):
        for key in these:
            if key not in those:
                lacking.setdefault(function_of(key), ([], []))[side].append(key)
    return {
        one: other
        for left, right in lacking.values()
        if len(left) == len(right)
        for one, other in zip(left, right, strict=True)
    }


class Catalogue:
    """The tests of one pytest session. The dispatcher gives it every world's listing."""

    def __init__(self, session: int, first: Listing, selection: Selection, selector: Selector, shaper: Shaper) -> None:
        self.settings = first.report.settings
        self.shard = Shard(selection)
        self.cases_of: dict[str, list[Case]] = {}  # By key, selected or not: a test may need another to run first.
        self._session = session
        self._first = first
        self._selector = selector
        self._shaper = shaper
        self._seen: set[str] = set()  # The keys of all listings.
        self._cases: dict[int, list[Case]] = {}  # Those in the plan, by size.
        self._keys: dict[int, list[str]] = {}  # By size, once that is settled: all that such a world collects.
        self._unsettled: set[int] = set()
        self._positions: dict[tuple[str, int, bool], dict[str, int]] = {}
        self._sizes_named = set(first.report.conventions.hidden_sizes)

    def first_cases(self) -> list[Case]:
        first = self._first
        cases = self.shard.cut(self._select(first, keys_of(first.items)))
        self._keep(cases)
        self._unsettled.update(first.report.conventions.hidden_sizes)
        if first.narrow:
            self._unsettled.add(first.ranks)
        else:
            self._keys[first.ranks] = keys_of(first.items)
        return cases

    def sizes_to_collect(self, all_named: bool) -> set[int]:
        """Those at which a world must collect, with all GPUs in sight, whether or not a test waits for it.

        `all_named`: a test that was asked for by name has not been found, and may exist only at another size.
        """
        return (self._unsettled | self._sizes_named if all_named else self._unsettled) - self._keys.keys()

    def is_incomplete(self, listing: Listing) -> bool:
        return not listing.errors <= self._first.errors

    def give_up_on(self, size: int) -> None:
        self._keys.setdefault(size, keys_of(self._first.items))

    def add(self, listing: Listing) -> Change:
        size, first = listing.ranks, self._first
        if self.is_incomplete(listing) or (listing.report.digest, size, listing.narrow) in self._positions:
            return Change()
        keys = keys_of(listing.items)
        if listing.narrow and size not in self._keys:
            if listing.report.digest == first.report.digest and not first.narrow:
                self._keys[size] = keys  # It depends on neither the size nor the GPUs.
            else:
                self._unsettled.add(size)
        if listing.narrow:
            return Change()
        if size in self._keys:
            self._seen.update(pair_by_place(self._keys[size], keys).values())
            return Change(self._late_cases(listing, keys))
        self._keys[size] = keys
        withdrawn = self._withdraw_all_but(keys, size, listing)
        return Change(self._late_cases(listing, keys), withdrawn, self._relink(listing, keys))

    def positions(self, listing: Listing) -> dict[str, int]:
        """Each test's place in that listing, by its key. Call this after `add`."""
        known = (listing.report.digest, listing.ranks, listing.narrow)
        if known not in self._positions or self.is_incomplete(listing):
            positions = {key: position for position, key in enumerate(keys_of(listing.items))}
            known_keys = self._keys.get(listing.ranks) or keys_of(self._first.items)
            for ours, theirs in pair_by_place(known_keys, positions).items():
                # In a narrow world, another id more likely names another number of GPUs.
                if not listing.narrow or any(case.sized_by_user for case in self.cases_of.get(ours, ())):
                    positions[ours] = positions[theirs]
            if self.is_incomplete(listing):
                return positions
            self._positions[known] = positions
        return self._positions[known]

    def _select(self, listing: Listing, keys: Sequence[str]) -> dict[Item, list[Case]]:
        """The selected cases of each item that no listing has had before."""
        selected = {}
        for position, (item, key) in enumerate(zip(listing.items, keys, strict=True)):
            if key not in self._seen:
                self._seen.add(key)
                needs = tuple(keys[need] for need in item.needs)
                chosen, others = (
                    [case._replace(session=self._session, position=position, needs=needs) for case in cases]
                    for cases in self._selector.select(item, key, self._shaper)
                )
                self._sizes_named.update(case.ranks for case in chosen + others if not case.skip)
                self.cases_of[key] = chosen + others
                if chosen:
                    selected[item] = chosen
        return selected

    def _keep(self, cases: Iterable[Case]) -> None:
        for case in cases:
            self._cases.setdefault(case.ranks, []).append(case)

    def _withdraw_all_but(self, keys: Sequence[str], size: int, listing: Listing) -> list[Case]:
        present, functions = set(keys), set(map(function_of, keys))
        modules = {item.id: item.skip for item in listing.items if item.skip}
        withdrawn = []
        for case in self._cases.get(size, ()):
            if case.key not in present and not case.skip:
                if function_of(case.key) not in functions:  # More than a parameter is missing, so say so.
                    case = case._replace(skip=modules.get(case.key.partition("::")[0]) or _not_at(size))
                withdrawn.append(case)
        return withdrawn

    def _relink(self, listing: Listing, keys: Sequence[str]) -> list[Case]:
        relinked = []
        for item, key in zip(listing.items, keys, strict=True):
            needs, cases = tuple(keys[need] for need in item.needs), self.cases_of.get(key, [])
            for number, case in enumerate(cases):
                if case.ranks == listing.ranks and case.needs != needs:
                    cases[number] = case._replace(needs=needs)
                    relinked.append(cases[number])
        return relinked

    def _late_cases(self, listing: Listing, keys: Sequence[str]) -> list[Case]:
        functions = {size: set(map(function_of, known)) for size, known in self._keys.items() if size != listing.ranks}
        added = []
        for item, cases in self._select(listing, keys).items():
            for case in filter(self.shard.takes_late, () if item.skip else cases):
                if case.ranks not in functions:
                    added.append(case)
                elif function_of(case.key) not in functions[case.ranks]:
                    added.append(case._replace(skip=_not_at(case.ranks)))
        self._keep(added)
        return added


def _not_at(size: int) -> str:
    return f"a world of {plural(size, 'rank')}, which is its size, does not collect it"
