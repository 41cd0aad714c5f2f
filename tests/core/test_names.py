from hypothesis import given
from hypothesis import strategies as st

from slurm_launch.core.names import expand_hostlist, from_spans, to_spans


@given(st.sets(st.integers(0, 50)))
def test_spans_lose_no_rank(ranks):
    assert from_spans(to_spans(ranks)) == sorted(ranks)


def test_hostlists():
    assert expand_hostlist("r[1-2]n[09-10],x,y[7,11]") == ["r1n09", "r1n10", "r2n09", "r2n10", "x", "y7", "y11"]
