import os
import shutil
import tempfile
from pathlib import Path

import hypothesis
import pytest

from tests import supplies
from tests.cluster.harness import Cluster, why_unavailable
from tests.site import Site

pytest_plugins = ["tests.cluster.sshd"]

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        scratch = os.environ["TESTS_SCRATCH"] = tempfile.mkdtemp(prefix="tests-", dir="/var/tmp")
        os.chmod(scratch, 0o755)
        config.add_cleanup(lambda: shutil.rmtree(scratch))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    slow = {"product", "needs", "cluster", "site", "request"}  # Those that start programs, or may.
    for item in items:
        if slow.isdisjoint(item._fixtureinfo.argnames) and "product" not in item.fixturenames:
            item.add_marker("quick")
    # Those that mostly wait go first, so that none is left to wait alone at the end. Those of the production
    # cluster stay together, so that few workers have to start one.
    items.sort(key=lambda item: ("disposable" not in item.fixturenames, "production" not in item.fixturenames))


def leave_out(reason):
    """In CI nothing may be left out."""
    if reason:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def needs():
    def check(*programs):
        missing = [name for name in programs if not shutil.which(name)]
        leave_out(missing and f"needs {', '.join(missing)}")

    return check


@pytest.fixture(scope="session")
def product():
    """Installed by the first worker that needs it."""
    return supplies.cached("product", supplies.install_product, Path(os.environ["TESTS_SCRATCH"])) / "env/bin"


@pytest.fixture(scope="session")
def cluster():
    leave_out(why_unavailable())
    with Cluster() as running:
        yield running


def site_in(parent, product, cluster=None, **how):
    directory = Path(tempfile.mkdtemp(prefix="project-", dir=parent))
    directory.chmod(0o755)
    site = Site(directory, product, cluster, **how)
    yield site
    site.close()


@pytest.fixture
def slurm(product, cluster):
    cluster.wait_until_idle()
    yield from site_in(cluster.shared, product, cluster)


@pytest.fixture
def local(product, tmp_path):
    yield from site_in(tmp_path, product)


@pytest.fixture(params=["slurm", "local"])
def site(request):
    """For behaviour that is promised on Slurm and with --local alike."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def caching(product):
    """A cluster whose shared filesystem remembers hits and misses for 30 s."""
    leave_out(why_unavailable())
    with Cluster(2, cache=30) as running:
        yield from site_in(running.shared, product, running)


@pytest.fixture
def disposable(product, request):
    """A cluster to break. An indirect parameter replaces settings of slurm.conf."""
    leave_out(why_unavailable())
    with Cluster(3, settings=getattr(request, "param", None)) as running:
        yield from site_in(running.shared, product, running, disposable=True)


@pytest.fixture
def few_ports(product):
    """Two nodes with a short SrunPortRange, few MPI ports, and a firewall. MPI over TCP cannot work there."""
    leave_out(why_unavailable())
    with Cluster(2, features=["few-ports"]) as running:
        yield from site_in(running.shared, product, running)


@pytest.fixture(scope="session")
def production_cluster():
    features = ("gpus", "prolog", "accounting", "aliases", "private-tmp")
    leave_out(why_unavailable(features))
    with Cluster(3, features=features) as running:
        yield running


@pytest.fixture
def production(product, production_cluster):
    """A site with GPUs, a Prolog, QOS limits, a /tmp for each job, and node names that only Slurm knows."""
    production_cluster.wait_until_idle()
    yield from site_in(production_cluster.shared, product, production_cluster)


def optional_site(product, feature):
    """For what even CI may lack: pyxis is in no package archive, and cgroup v1 is the kernel's choice."""
    leave_out(why_unavailable())
    if reason := why_unavailable([feature]):
        pytest.skip(reason)
    with Cluster(2, features=[feature]) as running:
        yield from site_in(running.shared, product, running)


@pytest.fixture
def pyxis(product):
    """Two nodes with pyxis. The image is `pyxis.cluster.image`."""
    yield from optional_site(product, "pyxis")


@pytest.fixture
def cgroups(product):
    """Two nodes on which the kernel enforces --mem."""
    yield from optional_site(product, "cgroups")
