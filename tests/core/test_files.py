import errno
from concurrent.futures import ThreadPoolExecutor

from slurm_launch.core import files


def test_exactly_one_writer_wins_and_leaves_no_draft(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda number: files.write_once(tmp_path / "file", b"%d" % number), range(8)))
    assert won.count(True) == 1 and (tmp_path / "file").read_text() == str(won.index(True))
    assert files.listing(tmp_path) == ["file"]


def test_a_stale_file_handle_is_read_again(tmp_path, monkeypatch):
    (tmp_path / "file").write_text("whole")
    faults = [OSError(errno.ESTALE, "stale")]

    def open_stale_once(*arguments):
        if faults:
            raise faults.pop()
        return open(*arguments)

    monkeypatch.setattr(files, "open", open_stale_once, raising=False)
    assert files.read_listed(tmp_path / "file") == b"whole" and not faults
