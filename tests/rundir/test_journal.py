from slurm_launch.core.outcome import Status
from slurm_launch.rundir.events import Finding, Judged, Notice
from slurm_launch.rundir.journal import JournalReader, JournalWriter


def test_a_journal_is_read_whole_past_a_torn_line_and_a_later_releases_events(tmp_path):
    path = tmp_path / "journal"
    event = Judged("t\udcff", Status.FAILED, findings=(Finding("a", "b\n\0"),), ranks={"failed": "0"})
    writer, reader = JournalWriter(path), JournalReader(path)
    writer.add(event)
    writer.flush()
    with path.open("a", encoding="ascii") as file:
        print('{"type":"Novel","at":1}\n{"type":"Notice","at":2,"novel":1,', end="", file=file, flush=True)
        assert [entry.event for entry in reader.read()] == [event]
        print('"text":"late"}', file=file, flush=True)
    assert [entry.event for entry in reader.read()] == [Notice("late")]
