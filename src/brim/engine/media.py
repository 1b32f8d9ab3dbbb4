"""Which pictures' encoder outputs are on the device, and in which rows."""

from array import array
from collections import OrderedDict
from dataclasses import dataclass

from brim.engine.messages import Media


@dataclass(frozen=True, slots=True)
class Picture:
    """Media in a prompt, whose placeholders end before `stop`."""

    media: Media
    stop: int


@dataclass(frozen=True, slots=True)
class Supply:
    """The rows that stand for a picture's tokens. If `fresh`, this step must first fill them."""

    picture: Picture
    rows: "array[int]"
    fresh: bool


class MediaCache:
    """A picture is held only for the step that reads it, and then stays until room is needed.

    So nothing waits for a release: the first picture of a step always fits.
    """

    def __init__(self, rows: int) -> None:
        self._free = array("i", reversed(range(rows)))
        self._rows: OrderedDict[bytes, array[int]] = OrderedDict()
        self._held: set[bytes] = set()

    def next_step(self) -> None:
        self._held.clear()

    def hold(self, picture: Picture) -> Supply | None:
        key, count = picture.media.key, picture.stop - picture.media.start
        fresh = key not in self._rows
        if fresh:
            spare = (len(rows) for other, rows in self._rows.items() if other not in self._held)
            if count > len(self._free) and count > len(self._free) + sum(spare):
                return None
            while count > len(self._free):
                self._free += self._rows.popitem(last=False)[1]
            self._rows[key] = self._free[-count:]
            del self._free[-count:]
        self._rows.move_to_end(key)
        self._held.add(key)
        return Supply(picture, self._rows[key], fresh)
