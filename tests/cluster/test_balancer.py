from array import array
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from brim.cluster.balancer import Balancer
from brim.engine.messages import Output, Sampling, Submit


def submit(request, prefix=0, length=640, max_tokens=16, **fields):
    prompt = array("i", [prefix] * length + [request]).tobytes()
    return Submit(request, prompt, Sampling(max_tokens), **fields)


def served(balancer, request):
    replica = balancer.place(request)
    balancer.note(Output(request.request, 0, [1], "length"))
    return replica


def test_a_prefix_goes_back_to_the_replica_that_has_it():
    balancer = Balancer(3, 10_000)
    homes = [served(balancer, submit(i, prefix=i)) for i in range(3)]

    assert homes == [0, 1, 2]
    assert [served(balancer, submit(3 + i, prefix=i)) for i in (2, 0, 1)] == [2, 0, 1]


def test_a_prefix_is_not_expected_under_another_salt_or_once_the_cache_has_turned_over():
    balancer = Balancer(2, 640)
    assert served(balancer, submit(0)) == 0
    assert served(balancer, submit(1, salt=b"other")) == 1
    assert served(balancer, submit(2, prefix=7)) == 0
    assert served(balancer, submit(3)) == 1


def test_a_popular_prefix_spreads_out():
    balancer = Balancer(2, 10_000)
    served(balancer, submit(0))

    counts = Counter(balancer.place(submit(i, max_tokens=256)) for i in range(1, 101))
    assert abs(counts[0] - counts[1]) <= 2


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 3), st.sampled_from([None, 0, 1, 2]))))
def test_nothing_is_owed_once_every_request_has_ended_in_any_way(requests):
    balancer = Balancer(2, 1000)
    for i, (prefix, n, aborted) in enumerate(requests):
        balancer.place(submit(i, prefix, n=n))
        balancer.end(i, aborted)
    for i, (_, n, _) in enumerate(requests):
        for index in range(n):
            balancer.note(Output(i, index, [1], "stop"))

    assert (balancer._backlogs, balancer._placed) == ([0, 0], {})
