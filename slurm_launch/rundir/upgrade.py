"""Bring what earlier releases wrote up to today's format, as it is read. No other module knows an old format."""

from typing import Any

Json = dict[str, Any]
_RENAMED_EVENTS = {"Pooled": "SlotsFound", "Equipped": "GpusFound"}


def upgrade_spec(spec: Json) -> Json:
    for holder in (spec, spec["judged"], *spec["services"]):
        if "given" in holder:
            holder["raw_options"] = holder.pop("given")
    return spec


class JournalUpgrade:
    """For one journal. Give it each record in turn."""

    def __init__(self) -> None:
        self._sessions: set[int] = set()

    def __call__(self, record: Json) -> Json | None:
        """None for a record that no longer means anything."""
        record["type"] = _RENAMED_EVENTS.get(record["type"], record["type"])
        match record:
            case {"type": "NodePhase", "phase": "started"}:
                return None
            case {"type": "Planned"}:
                record.setdefault("session", len(self._sessions))
                self._sessions.add(record["session"])
        return record
