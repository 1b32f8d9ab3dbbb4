"""What a worker is told, before `Start`, about where it runs and how to find the other ranks."""

from msgspec import Struct


class Seat(Struct, frozen=True, tag=True):
    meeting: str | tuple[str, int]  # the first rank's: an abstract Unix socket, or a TCP address
    secret: str = ""  # that all who meet must know
    host: str = ""  # this machine's address, if not the one by which it reaches the meeting
    cores: tuple[int, ...] = ()  # to keep to, if any
    cards: str = ""  # CUDA_VISIBLE_DEVICES with its own card first, if that must change
