"""syrupy, whose sessions each run a part of the suite."""

import re

SHAPE = {"shape": ("-N2", "--ntasks-per-node=2", "--mpi=none", "--failure-grace=1", "--worlds=2", "--test-ranks=2")}
SUITE = """
from syrupy.extensions.json import JSONSnapshotExtension
@pytest.mark.parametrize("n", range(4))
def test_each(snapshot, n): assert snapshot(name=f"{n}-of-rank{rank}") == os.environ["VALUE"]
def test_root(snapshot):
    if rank == 0: assert snapshot == "root"
def test_json(snapshot): assert snapshot.use_extension(JSONSnapshotExtension) == {"a": 1}
def test_last(snapshot):
    if os.environ["VALUE"] == "crash": os._exit(1)
    assert snapshot == "last"
"""
OBSOLETE = "# name: test_gone\n  'gone'\n# ---\n"


def test_snapshots_are_those_of_one_session_that_all_ranks_and_worlds_took_part_in(local):
    local.use("syrupy")
    local.plain_tests(SUITE)
    file = local.dir / "__snapshots__/test_it.ambr"

    def run(value, *words, ours=(), expect=0):
        return local.run(*ours, "--", "pytest", *words, env={"VALUE": value}, expect=expect, **SHAPE)

    def values():
        return sorted(re.findall(r"^  '(\w+)'", file.read_text(), re.MULTILINE))

    run("crash", "--snapshot-update", expect=1)
    assert values() == ["crash"] * 8 + ["root"]
    file.write_text(file.read_text() + OBSOLETE)
    run("new", "--snapshot-update")
    assert values() == ["last", *["new"] * 8, "root"]
    file.write_text(file.read_text() + OBSOLETE)
    whole = run("new", expect=1)
    assert whole.counts == {"passed": 7}
    assert re.findall("unused in .*", whole.output) == ["unused in __snapshots__/test_it.ambr: test_gone"]
    run("new", "--snapshot-update", ours=["--only=test_it.py::test_root"])
    assert values() == ["gone", "last", *["new"] * 8, "root"]
