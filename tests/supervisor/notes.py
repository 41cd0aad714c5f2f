"""Where and when each test ran, as the tests themselves saw it."""

import json

# Each rank of each test notes when and where it ran, and with what.
NOTES = """
import json
@pytest.fixture(autouse=True)
def note(request, tmp_path):
    start = time.time()
    yield
    env = os.environ
    row = dict(test=request.node.name, rank=rank, node=env["SLURM_LAUNCH_NODE"], start=start, end=time.time(),
               gpus=env.get("CUDA_VISIBLE_DEVICES", ""), port=env.get("MASTER_PORT"), tmp=str(tmp_path.parent),
               cpus=sorted(os.sched_getaffinity(0)), size=env["SLURM_LAUNCH_WORLD_SIZE"])
    pathlib.Path(f"note-{os.urandom(6).hex()}").write_text(json.dumps(row))
"""


def notes(site):
    return [json.loads(path.read_text()) for path in site.dir.glob("note-*")]


def moments(site):
    """For each start of a rank's test, the notes of all that were running then."""
    rows = notes(site)
    return [[other for other in rows if other["start"] <= row["start"] < other["end"]] for row in rows]
