"""Fetches a request's attachments side by side, within the plan's line for them."""

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial

from brim.config.options import Options
from brim.frontend.pool import Charge, Pool
from brim.inputs.attachments import Attachment
from brim.inputs.fetch import Fetcher
from brim.memory.admission import FETCH_BYTES, MIB, Shares

_FETCHERS = 4  # for one request


class _Crowded(Exception):
    """Other requests hold the memory that a file needs."""


class Downloads:
    def __init__(self, options: Options, shares: Shares) -> None:
        self._fetcher, self._pool = Fetcher(options), Pool(shares.downloads)
        self._file_bytes = min(shares.files, options.max_media_download_size_mb * MIB)

    async def fetch(self, items: Sequence[Attachment], files: ExitStack) -> list[Attachment]:
        """A charge grows as its files come. If it cannot, they wait for the whole limit instead."""
        urls = sum(isinstance(item.source, str) for item in items)
        if not urls:
            return list(items)
        fetchers = min(urls, _FETCHERS)
        charge = files.enter_context(await self._pool.charge(fetchers * FETCH_BYTES))
        with suppress(_Crowded):
            return await self._fetch_within(items, fetchers, charge)
        charge.release()
        whole = await self._pool.charge(fetchers * FETCH_BYTES + self._file_bytes)
        return await self._fetch_within(items, fetchers, files.enter_context(whole))

    async def _fetch_within(
        self, items: Sequence[Attachment], fetchers: int, charge: Charge
    ) -> list[Attachment]:
        fetched, sizes, line = list(items), [0] * len(items), enumerate(items)

        def claim(at: int, size: int) -> None:
            sizes[at] = max(sizes[at], size)
            if sum(sizes) > self._file_bytes:
                raise ValueError(
                    f"a request may have {self._file_bytes:,} bytes fetched. That limit follows "
                    "--memory-budget and VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB"
                )
            if not charge.try_raise_to(fetchers * FETCH_BYTES + sum(sizes)):
                raise _Crowded

        async def fetch() -> None:
            for at, item in line:
                if isinstance(item.source, str):
                    file = await self._fetcher.fetch(item.kind, item.source, partial(claim, at))
                    fetched[at] = Attachment(item.kind, file)

        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(fetchers):
                    tasks.create_task(fetch())
        except ExceptionGroup as errors:
            fetched.clear()  # the traceback would keep them
            raise errors.exceptions[0] from None
        charge.lower_to(sum(sizes))
        return fetched
