"""Which tests build on earlier ones."""

from tests import supplies
from tests.plugin.plain_pytest import answer_of, output_of, start

CONFTEST = """
    import json
    from slurm_launch.plugin.units import needs_of
    def pytest_collection_finish(session):
        names = [item.nodeid.partition("::")[2].replace("test_", "").replace("Test", "") for item in session.items]
        needs = {names[position]: [names[one] for one in earlier] for position, earlier in needs_of(session.items).items()}
        print("ANSWER", json.dumps(needs))
"""


def needs(directory, source, bin=None):
    return answer_of(start(directory, {"conftest.py": CONFTEST, "test_it.py": source}, "--co", bin=bin))


def test_the_methods_of_a_class_that_shares_state_form_a_chain(tmp_path):
    source = """
        import pytest, unittest
        @pytest.fixture(scope="class")
        def model(): return object()
        @pytest.fixture(scope="session", autouse=True)
        def environment(): return {}
        class Steps:
            def test_1(self): self.step()
            def test_2(self): pass
            def test_3(self): pass
            def step(self): pass
        @pytest.mark.usefixtures("model")
        class TestFixture(Steps): pass
        class TestSetup(Steps):
            def setup_class(cls): pass
        class TestUnitSetup(Steps, unittest.TestCase):
            @classmethod
            def setUpClass(cls): pass
        class TestType(Steps):
            def step(self): type(self).made = 1
        class TestDunder(Steps):
            def step(self): self.__class__.count += 1
        class TestName(Steps):
            def step(self): setattr(TestName, "made", 1)
        class TestClassMethod(Steps):
            @classmethod
            def step(cls): cls.made = 1
        class TestFills(Steps):
            seen = {"count": 0}
            def step(self): self.seen["count"] += 1
        class TestAppends(Steps):
            seen = []
            def step(self): self.seen.append(1)
        @pytest.mark.incremental
        class TestMarked(Steps): pass

        class TestPlain(Steps, unittest.TestCase):
            sizes = [1, 2]
            def setUp(self): self.made = [type(self).__name__]
            def step(self): self.made.append(self.sizes[0])
        class TestSpawns(TestFixture):
            is_dist_test = True
    """
    chained = ["Fixture", "Setup", "UnitSetup", "Type", "Dunder", "Name", "ClassMethod", "Fills", "Appends", "Marked"]
    assert needs(tmp_path, source) == {f"{name}::{n + 1}": [f"{name}::{n}"] for name in chained for n in (1, 2)}


def test_tests_that_touch_the_same_state_of_a_module_form_a_chain(tmp_path):
    source = """
        import os, pytest
        SIZES, RESULTS, CACHE, total = [1, 2], [], {}, 0
        @pytest.fixture(scope="module")
        def shared():
            state = {}
            yield state
            state.clear()
        @pytest.fixture(scope="module")
        def settings():
            found = {}
            found["size"] = 1
            return found
        def record(value): RESULTS.append(value)
        def load(name): return CACHE.setdefault(name, name)
        def test_sets():
            global total
            total = 1
        def test_records(): record(1)
        def test_fills(shared): shared["a"] = 1
        def test_stashes(): pytest.mesh = 1
        @pytest.mark.parametrize("n", SIZES)
        def test_alone(n, settings):
            os.environ["A"] = load(SIZES[0])
        def test_alone_too(settings): load("b")
        def test_reads(shared): assert total and RESULTS and shared and pytest.mesh
    """
    assert needs(tmp_path, source) == {"reads": ["sets", "records", "fills", "stashes"]}


DEPENDENT = """
    import pytest
    from pytest_dependency import depends
    dependency = pytest.mark.dependency
    @dependency()
    @pytest.mark.parametrize("n", [1, 2])
    def test_a(n): pass
    @dependency(name="built")
    def test_b(): pass
    def test_unmarked(): pass
    class TestGroup:
        @dependency()
        def test_a(self): pass
        @dependency(depends=["test_a"], scope="class")
        def test_b(self): pass
    @dependency(depends=["test_a[1]", "built", "TestGroup::test_a"])
    def test_module(): pass
    @dependency(depends=["test_it.py::test_a[2]"], scope="session")
    def test_session(): pass
    def test_calls(request): depends(request, ["built"])
    def test_computes(request): depends(request, [f"test_a[{n}]" for n in (1, 2)])
    @dependency(depends=["test_unmarked", "test_later"])
    def test_unknown(): pass
    @dependency()
    def test_later(): pass
"""


def test_pytest_dependency_names_what_a_test_needs_and_can_be_told_that_it_passed(tmp_path):
    bin = supplies.suite_with("pytest-dependency")
    assert needs(tmp_path, DEPENDENT, bin) == {
        "Group::b": ["Group::a"],
        "module": ["a[1]", "b", "Group::a"],
        "session": ["a[2]"],
        "calls": ["b"],
        "computes": ["a[1]", "a[2]", "b", "Group::a", "Group::b", "module", "session"],
    }
    conftest = """
        from slurm_launch.plugin.units import assume
        def pytest_collection_modifyitems(items):
            for item in items[:5]: assume(item, "passed")
            del items[:5]
    """
    assert "6 passed, 1 skipped" in output_of(start(tmp_path, {"conftest.py": conftest}, bin=bin))
