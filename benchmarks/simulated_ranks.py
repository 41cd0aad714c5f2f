"""Stands in for mpiexec under --local: one process that plays every rank, each on its own real socket."""

import json
import os
import resource
import socket
import sys
from pathlib import Path

size, step = int(sys.argv[2]), json.loads(Path(sys.argv[-1]).read_text())
hosts, tests = os.environ["SLURM_LAUNCH_PRETEND_HOSTS"].split(","), int(os.environ["TESTS"])
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def line(kind, **fields):
    return json.dumps({"type": kind, **fields}).encode() + b"\n"


def await_order(link, *wanted):
    while (order := json.loads(link.readline()))["type"] not in wanted:
        items = [{"id": f"test_it.py::test_it[{number}]"} for number in range(tests)]
        send([link], line("Items", items=items, last=True) if order["type"] == "ListItems" else line("Beat"))
    return order


def send(links, data):
    for link in links:
        link.write(data)
        link.flush()


links = []
for rank in range(size):
    connection = socket.create_connection((step["address"]["hosts"][0], step["address"]["port"]), timeout=120)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    links.append(connection.makefile("rwb"))
    send(links[-1:], line("Hello", token=step["token"], step=step["name"], node=hosts[rank], rank=rank, size=size))
collected = line("Collected", digest="d", mpi_size=size)
send(links, line("Installed") + line("Released") + line("SessionStarted") + collected)
for position in range(tests + 1):
    done = line("TryFinished", position=position, status="passed", duration=0.001, mpi_size=size)
    for link in links:
        running = await_order(link, "RunTest", "FinishSession")["type"] == "RunTest"
        send([link], done if running else line("FixturesTornDown") + line("SessionFinished", status=0))

supervisor = Path(f"/proc/{os.getppid()}")
peak = next(row for row in (supervisor / "status").read_text().splitlines() if row.startswith("VmHWM"))
ticks = sum(map(int, (supervisor / "stat").read_text().rpartition(")")[2].split()[11:13]))
Path("measured.json").write_text(json.dumps({"megabytes": int(peak.split()[1]) / 1000, "cpu": ticks}))
send(links, line("Exited", code=0))
for link in links:
    await_order(link, "End")
