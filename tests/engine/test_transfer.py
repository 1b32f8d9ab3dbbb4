"""Pairs of engines on the toy device, with real threads and sockets between them."""

import itertools
import select
import socket
import threading
from array import array
from contextlib import suppress
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from brim.engine.framing import frame
from brim.engine.lookup import Lookup
from brim.engine.messages import Abort, Blueprint, Handle, Start, Transfer
from brim.engine.store import Loan
from brim.transfer import leases
from brim.transfer.engine import SplitEngine
from brim.transfer.shares import Share
from brim.transfer.wire import Channel, Done, Grant, Pull, Refusal, Release
from tests.engine.test_pictures import LARGEST, chats, expected, submit
from tests.engine.toy import Device, answers, draft_with, limits_of, packed

numbers = itertools.count()


class Node:
    def __init__(
        self,
        blocks=64,
        block=4,
        seqs=4,
        steps_in_flight=2,
        caching=True,
        seed=0,
        snapshots=0,
        window=0,
        **transfer,
    ):
        limits = limits_of(
            tokens=7, seqs=seqs, length=80, block=block, media=LARGEST, snapshots=snapshots
        )
        self.device = device = Device(limits, blocks, steps_in_flight, window, snapshots > 0)
        settings = Transfer("127.0.0.1", **transfer)
        start = Start(Blueprint({}, limits), blocks, None, seed, caching, transfer=settings)
        share = Share(device.recording, device.arena, device.cache)
        sections = share.geometry.sections  # The toy's lanes lie where its tokens do.
        sections |= {("lane", lane): sections["lane", 0] for lane in (1, 2) if window}
        self.engine, self.reports = SplitEngine(device, device.recording, start, share), []
        self.step()

    def step(self):
        self.reports.append(self.engine.step())

    def until(self, condition):
        """Steps as the worker does: only when there is work, or the bell has rung."""
        while not condition():
            assert self.engine.busy or select.select([self.engine.bell], [], [], 20)[0], "stuck"
            self.step()

    def settle(self):
        self.step()
        self.until(
            lambda: (
                not self.engine.busy
                and not (self.reports[-1].stats.used_blocks or self.reports[-1].stats.waiting)
            )
        )

    def finish(self, *submits):
        for each in submits:
            self.engine.submit(each)
        wanted = {(each.request, index) for each in submits for index in range(each.n)}
        self.until(
            lambda: (
                wanted
                <= {(o.request, o.index) for r in self.reports for o in r.outputs if o.finish}
            )
        )
        return [answers(self.reports)[each.request, each.n - 1] for each in submits]

    def lease(self, chat):
        request = next(numbers)
        self.finish(submit(request, chat, 1, lease=str(request)))
        return Handle("127.0.0.1", self.news[-1].port, str(request))

    @property
    def news(self):
        return [report.transfers for report in self.reports if report.transfers]

    @property
    def pulls(self):
        return [pull for news in self.news for pull in news.pulls]

    def forget(self):
        self.reports = self.reports[-1:]


def call(handle, message):
    channel = Channel(socket.create_connection((handle.host, handle.port)), 20)
    channel.say(message)
    return channel


def ask(chat, source, max_tokens=4, **fields):
    return submit(next(numbers), chat, max_tokens, source=source, **fields)


@pytest.fixture(scope="module")
def producer():
    return Node(blocks=400)


@pytest.fixture(scope="module", params=["attention", "recurrent", "windowed"])
def nodes(request):
    snapshots, window = 2 * (request.param == "recurrent"), 6 * (request.param == "windowed")
    node = partial(Node, snapshots=snapshots, window=window)
    made = [
        node(800, snapshots=4 * snapshots),
        node(80 + 5 * window, 1),
        node(11 + window, 8, steps_in_flight=1),
        node(22 + window, 4, seqs=2, caching=False),
        node(24 + window, 4, steps_in_flight=3),
    ]
    for each in made[::2]:
        draft_with(each.engine, Lookup(1, 3))
    return made


@settings(max_examples=60)
@given(
    st.integers(0, 3),
    st.lists(
        st.tuples(chats, st.integers(1, 16), st.integers(1, 3), st.integers(0, 7)), max_size=6
    ),
)
def test_any_traffic_through_a_pair_gets_the_single_answers_and_leaks_nothing(
    nodes, which, arrivals
):
    (producer, *others), kept = nodes, []
    consumer = others[which]
    for node in producer, consumer:
        node.forget()
    handles = [producer.lease(chat) for chat, *_ in arrivals]
    for handle, (chat, max_tokens, n, chance) in zip(handles, arrivals, strict=True):
        handle = replace(handle, lease="ended") if chance == 4 else handle
        consumer.engine.submit(asked := ask(chat, handle, max_tokens, n=n, priority=chance % 2))
        for _ in range(chance % 4):
            consumer.step()
        if chance > 5:
            consumer.engine.abort(Abort(asked.request))
        else:
            kept += [((asked.request, i), expected(chat, max_tokens)) for i in range(n)]
    consumer.settle()

    assert all(answers(consumer.reports)[choice] == tokens for choice, tokens in kept)
    assert not any(pull.error for pull in consumer.pulls if pull.source.lease != "ended")
    for handle in handles:  # as the front end does with those that were not pulled
        with call(handle, Release([handle.lease])):
            pass
    producer.settle()


def test_the_decoder_computes_one_token_of_the_prompt_and_encodes_no_picture(producer):
    consumer, chat = Node(block=8), [[1, 2], (3, 4, 0), [3]]

    assert consumer.finish(ask(chat, producer.lease(chat))) == [expected(chat)]
    assert (consumer.device.computed, consumer.device.encoded) == (1 + 3, 0)
    assert [(pull.tokens, pull.size_bytes) for pull in consumer.pulls] == [(14, 14 * 4)]


def test_windowed_layers_hold_and_send_only_their_window():
    producer, consumer, chat = Node(window=6), Node(block=8, window=6), [[1, 2, 3] * 20]
    handle = producer.lease(chat)
    producer.step()
    assert producer.reports[-1].stats.used_blocks == 15 + 2 * 2

    assert consumer.finish(ask(chat, handle)) == [expected(chat)]
    assert consumer.device.computed == 1 + 3
    assert [(pull.tokens, pull.size_bytes) for pull in consumer.pulls] == [(59, (59 + 2 * 5) * 4)]


@pytest.mark.parametrize(
    ("second", "tokens"),
    [([[1] * 16], 0), ([[1] * 17], 0), ([[1] * 9, [2] * 6], 6), ([[2] * 16], 15)],
)
def test_only_what_the_decoder_lacks_is_pulled(producer, second, tokens):
    consumer = Node()
    for chat in [[1] * 16], second:
        assert consumer.finish(ask(chat, producer.lease(chat))) == [expected(chat)]

    assert [pull.tokens for pull in consumer.pulls] == [15, tokens]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"chat": [[1] * 8, (2, 2, 0), [2]]}, "another prompt"),
        ({"chat": [[1] * 8, (2, 2, 1), [1]]}, "another prompt"),
        ({"salt": b"other"}, "another prompt"),
        ({"lease": "guessed"}, "no such lease"),
        ({"seed": 1}, "another model"),
    ],
)
def test_a_wrong_handle_costs_a_prefill_and_reaches_neither_answer_nor_cache(
    producer, fault, reason
):
    chat = [[1] * 8, (2, 2, 0), [1]]
    consumer, handle = Node(seed=fault.get("seed", 0)), producer.lease(chat)
    chat, handle = fault.get("chat", chat), replace(handle, lease=fault.get("lease", handle.lease))

    for _ in range(2):
        assert consumer.finish(ask(chat, handle, salt=fault.get("salt", b""))) == [expected(chat)]

    assert reason in consumer.pulls[0].error


class Impostor:
    """A peer that answers every connection with `words`, then hangs up unless it is `frozen`."""

    def __init__(self, words, frozen=False):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.words, self.heard, self.held = words, threading.Event(), []
        self.handle = Handle(*self.listener.getsockname(), "any")
        threading.Thread(target=self._serve, args=(frozen,), daemon=True).start()

    def _serve(self, frozen):
        while True:
            connection = self.listener.accept()[0]
            with suppress(ConnectionError):  # as when it is not a pull
                Channel(connection).hear(Pull)
                connection.sendall(self.words)
            self.held.append(connection) if frozen else connection.close()
            self.heard.set()


@pytest.mark.parametrize(
    ("words", "frozen", "reason"),
    [
        (frame(Grant()) + bytes(20), False, "cut"),
        (frame(Grant()) + bytes(20), True, "timed out"),
        (frame(Grant()) + b"\xff" * 999, True, "too long"),
        (b"", True, "timed out"),
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", True, "too long"),
        (frame(Refusal("line\nbreak")), True, "not brim's"),
    ],
)
def test_a_pull_that_breaks_off_costs_a_prefill(words, frozen, reason):
    consumer, peer = (
        Node(seqs=8, timeout_s=0.2 if reason == "timed out" else 20),
        Impostor(words, frozen),
    )
    many = [[[i % 5, i // 5] * 8] for i in range(8)]

    assert consumer.finish(*(ask(chat, peer.handle) for chat in many)) == list(map(expected, many))
    assert [reason in pull.error for pull in consumer.pulls] == [True] * 8
    consumer.settle()


def test_an_address_outside_the_peers_is_not_dialled():
    consumer, chat = Node(peers=("127.0.0.2",)), [[1] * 9]
    with socket.create_server(("127.0.0.1", 0)) as other:
        assert consumer.finish(ask(chat, Handle(*other.getsockname(), "any"))) == [expected(chat)]

        assert '"peers"' in consumer.pulls[0].error and not select.select([other], [], [], 0)[0]


def test_what_a_lying_peer_sends_stays_with_those_who_named_it(producer):
    consumer, chat = Node(), [[1] * 17]
    liar = Impostor(frame(Grant()) + packed([2] * 16) + frame(Done()))

    assert consumer.finish(ask(chat, liar.handle)) == [expected([[2] * 16, [1]])]
    assert consumer.finish(ask(chat, None), ask(chat, producer.lease(chat))) == [expected(chat)] * 2


def test_blocks_that_a_pull_may_still_write_outlast_an_abort_but_not_the_deadline():
    consumer, peer = Node(timeout_s=20), Impostor(frame(Grant()), frozen=True)
    consumer.engine.submit(asked := ask([[1] * 16], peer.handle, n=2))
    consumer.step()
    assert peer.heard.wait(20) and not consumer.engine.busy

    consumer.engine.abort(Abort(asked.request))
    consumer.step()
    assert consumer.reports[-1].stats.used_blocks == 4
    peer.held[0].close()
    consumer.settle()


def test_a_pull_waits_for_the_steps_that_still_write_to_its_blocks(producer):
    consumer, chat = Node(steps_in_flight=3), [[2, 0] * 8]
    handle = producer.lease(chat)
    consumer.engine.submit(other := ask([[1] * 40], None))
    consumer.step(), consumer.step()
    consumer.engine.abort(Abort(other.request))
    consumer.engine.submit(asked := ask(chat, handle))
    consumer.step()
    select.select([consumer.engine.bell], [], [], 0.2)  # time enough for a pull that did not wait

    consumer.settle()
    assert answers(consumer.reports) == {(asked.request, 0): expected(chat)}


def test_leases_hold_prefill_back_until_they_end():
    node = Node(blocks=20)
    handles = [node.lease([[i] * 40]) for i in range(2)]
    node.engine.submit(submit(next(numbers), [[3] * 40], 1))
    node.until(lambda: not node.engine.busy)
    assert (node.reports[-1].stats.waiting, node.news[-1].leases) == (1, 2)

    with call(handles[0], Release([handles[0].lease])):
        node.until(lambda: len(answers(node.reports)) == 3)


def test_a_lease_that_nobody_pulls_expires():
    node = Node(lease_s=0.05)
    node.lease([[1] * 9])
    node.settle()

    assert (sum(news.expired for news in node.news), node.news[-1].leases) == (1, 0)


def test_the_table_of_leases_keeps_deadlines_and_its_bound(monkeypatch):
    now, ended = [0.0], []
    monkeypatch.setattr(leases, "monotonic", lambda: now[0])
    table = leases.Leases(30, lambda lease, expired: ended.append((lease.prompt, expired)))
    for name in "abca":
        table.grant(name, leases.Lease(name, Loan(array("i"))))
    now[0] = 20
    table.renew(["b", "unknown"])
    now[0] = 31

    assert table.expire() == 19
    assert ended == [("a", False), ("c", True), ("a", True)]
    table.grant("d", leases.Lease("d", Loan(array("i", bytes(leases.LEASES_BYTES - 600)))))
    assert ended[3:] == [("b", True)] and table.take("d") and not table.take("d")
