from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from brim.engine.blocks import BlockPool, chain_key

BLOCKS = 8


class Holders(RuleBasedStateMachine):
    """Holders come and go, each wanting the blocks of some text and writing those it lacks."""

    def __init__(self):
        super().__init__()
        self.pool, self.holders, self.contents = BlockPool(BLOCKS), [], {}

    @rule(text=st.text("ab", min_size=1, max_size=5))
    def hold(self, text):
        keys = [text[: i + 1].encode() for i in range(len(text))]
        found = self.pool.find(keys)
        held = {block for blocks, _ in self.holders for block in blocks}
        blocks = self.pool.take(len(keys) - len(found), found)
        assert (blocks is not None) == (len(held | set(found)) + len(keys) - len(found) <= BLOCKS)
        if blocks:
            for block, key in list(zip(blocks, keys, strict=True))[len(found) :]:
                self.contents[block] = key
                self.pool.publish(block, key)
            self.holders.append((blocks, keys))

    @precondition(lambda self: self.holders)
    @rule(random=st.randoms())
    def release(self, random):
        self.pool.release(self.holders.pop(random.randrange(len(self.holders)))[0])

    @invariant()
    def every_holder_has_its_own_contents_and_the_rest_is_free(self):
        for blocks, keys in self.holders:
            assert [self.contents[block] for block in blocks] == keys
        held = Counter(block for blocks, _ in self.holders for block in blocks)
        assert self.pool.free_blocks == BLOCKS - len(held)
        assert all(0 <= block < BLOCKS for block in held)


TestHolders = Holders.TestCase
TestHolders.settings = settings(derandomize=True, deadline=None)


def test_the_end_of_the_oldest_prefix_is_evicted_first():
    pool = BlockPool(4)
    for keys in ([b"a", b"ab"], [b"x", b"xy"]):
        blocks = pool.take(2)
        for block, key in zip(blocks, keys, strict=True):
            pool.publish(block, key)
        pool.release(blocks)

    pool.take(1)

    assert [len(pool.find(keys)) for keys in ([b"a", b"ab"], [b"x", b"xy"])] == [1, 2]


def test_a_block_is_used_again_before_an_untouched_one():
    pool = BlockPool(100)
    pool.release(first := pool.take(3))

    assert sorted(pool.take(3)) == first


def test_bytes_cannot_move_between_the_parts_of_a_key():
    assert len({chain_key(b"", b"ab", b""), chain_key(b"a", b"b"), chain_key(b"", b"a", b"b")}) == 3
