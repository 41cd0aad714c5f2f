import os
from urllib.request import urlopen


def test_a_request_passes_through_two_other_nodes():
    route = urlopen(os.environ["ROUTER"], timeout=10).read().decode().split()
    assert len({*route, os.environ["SLURM_LAUNCH_NODE"]}) == 3
