"""Shapes from other projects' markers."""

import pytest


@pytest.mark.parametrize(
    ("package", "words", "source", "steps"),
    [
        (
            "mpi-pytest",
            [],
            "def test_serial(): assert comm.size == 1\n@pytest.mark.parallel\ndef test_three(): assert comm.size == 3\n"
            "@pytest.mark.parallel([1, 3])\ndef test_both(): pass",
            [3, 1],
        ),
        (
            "pytest-isolate-mpi",
            [],
            "def test_serial(): assert comm.size == 1\n"
            "@pytest.mark.mpi(ranks=[1, 2])\ndef test_sized(mpi_ranks): assert comm.size == mpi_ranks",
            [3, 1, 2],
        ),
        (
            "testflo",
            [],
            "import unittest\nclass TestTwo(unittest.TestCase):\n    N_PROCS = 2\n    def test_it(self): assert comm.size == 2\n"
            "def test_serial(): assert comm.size == 1",
            [3, 2, 1],
        ),
        (
            "pytest-mpi",
            ["--test-ranks=1", "--env=PYTEST_ADDOPTS=--with-mpi"],
            "def test_default(): assert comm.size == 1\n@pytest.mark.mpi(min_size=2)\ndef test_two(): assert comm.size == 2",
            [1, 2],
        ),
    ],
    ids=["mpi-pytest", "pytest-isolate-mpi", "testflo", "pytest-mpi"],
)
def test_other_runners_markers_give_a_test_its_size(local, package, words, source, steps):
    local.use(package)
    local.mpi_tests(source)
    run = local.run(*words, "--", "pytest", shape=("-N3",))
    assert set(run.counts) == {"passed"} and run.steps == steps
