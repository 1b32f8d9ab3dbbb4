"""Chooses the replica that would have the least to do for a request, its backlog included."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from brim.engine.messages import Output, Submit

_RUN_TOKENS = 64  # prefixes are remembered in runs of this many
_MOST_RUNS = 8192  # for each replica: about 1 MiB
_DECODE_COST = 2  # of a generated token, in prompt tokens
_LIKELY_TOKENS = 256  # most answers stop long before `max_tokens`


@dataclass(slots=True)
class _Placed:
    replica: int
    prefill: int  # the costs that are still to be paid: the prompt's,
    decode: int  # and each choice's
    choices: set[int]


class Balancer:
    """What a replica has cached is guessed from what it was sent, so the engines need not say."""

    def __init__(self, replicas: int, cache_tokens: int) -> None:
        self._backlogs = [0] * replicas
        self._prefixes = [OrderedDict[int, None]() for _ in range(replicas)]
        self._most_runs = min(cache_tokens // _RUN_TOKENS, _MOST_RUNS)
        self._placed: dict[int, _Placed] = {}
        self._turn = 0  # equals take turns

    def place(self, submit: Submit, replica: int | None = None) -> int:
        keys, count = list(_keys(submit)), len(self._backlogs)
        prefills = [
            len(submit.prompt) // 4 - _RUN_TOKENS * _known(keys, prefixes)
            for prefixes in self._prefixes
        ]
        if replica is None:
            order = ((self._turn + step) % count for step in range(count))
            replica = min(order, key=lambda each: self._backlogs[each] + prefills[each])
            self._turn = replica + 1
        decode = _DECODE_COST * min(submit.sampling.max_tokens, _LIKELY_TOKENS)
        self._placed[submit.request] = _Placed(
            replica, prefills[replica], decode, set(range(submit.n))
        )
        self._backlogs[replica] += prefills[replica] + submit.n * decode
        prefixes = self._prefixes[replica]
        for key in reversed(keys):  # the end is forgotten first, as in the cache
            prefixes[key] = None
            prefixes.move_to_end(key)
        while len(prefixes) > self._most_runs:
            prefixes.popitem(last=False)
        return replica

    def replica_of(self, request: int) -> int | None:
        placed = self._placed.get(request)
        return placed.replica if placed else None

    def note(self, output: Output) -> None:
        if placed := self._placed.get(output.request):
            self._backlogs[placed.replica] -= placed.prefill
            placed.prefill = 0
            if output.finish:
                self.end(output.request, output.index)

    def end(self, request: int, index: int | None) -> None:
        """One choice, or all of them."""
        placed = self._placed[request]
        ended = placed.choices if index is None else placed.choices & {index}
        self._backlogs[placed.replica] -= len(ended) * placed.decode
        placed.choices -= ended
        if not placed.choices:
            self._backlogs[placed.replica] -= self._placed.pop(request).prefill


def _keys(submit: Submit) -> Iterator[int]:
    pictures = {media.start // _RUN_TOKENS: media.key for media in reversed(submit.media)}
    key, size = hash(submit.salt), 4 * _RUN_TOKENS
    for run in range(len(submit.prompt) // size):
        key = hash((key, submit.prompt[run * size : (run + 1) * size], pictures.get(run)))
        yield key


def _known(keys: list[int], prefixes: OrderedDict[int, None]) -> int:
    return next((at for at, key in enumerate(keys) if key not in prefixes), len(keys))
