import asyncio

from hypothesis import given, settings
from hypothesis import strategies as st

from brim.frontend.pool import Pool
from brim.memory.admission import MIB, TOKENIZER_BYTES, Shares, front_end_bytes, work_bytes

turns = st.integers(0, 6)


@settings(max_examples=200)
@given(st.lists(st.tuples(st.integers(1, 10), turns, st.none() | turns), max_size=12))
def test_a_pool_serves_in_order_never_overfills_and_ends_empty_whoever_gives_up(users):
    pool, served = Pool(10), []

    async def pass_turns(count):
        for _ in range(count):
            await asyncio.sleep(0)

    async def use(number, size, held):
        await pool.take(size)
        try:
            served.append(number)
            assert pool.used_bytes <= 10
            await pass_turns(held)
        finally:
            pool.give(size)

    async def run(number, size, held, patience):
        task = asyncio.create_task(use(number, size, held))
        if patience is not None:
            await pass_turns(patience)
            task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() or task.result() is None

    async def main():
        await asyncio.gather(*(run(number, *user) for number, user in enumerate(users)))

    asyncio.run(main())

    assert served == sorted(served)
    assert {number for number, user in enumerate(users) if user[2] is None} <= set(served)
    assert pool.used_bytes == 0


@given(st.integers(1, 1 << 40), st.integers(16, 1 << 20))
def test_the_shares_fit_the_line_and_hold_many_requests_of_full_length(budget, length):
    total = front_end_bytes(budget, length)
    shares = Shares.of(total)

    assert sum(vars(shares).values()) + TOKENIZER_BYTES <= total
    assert shares.work >= 50 * work_bytes(16, 1, length - 16, None, None)
    assert shares.work >= work_bytes(length, 1, 0, None, 20)
    assert total <= max(1024 * MIB, 2048 * length)
