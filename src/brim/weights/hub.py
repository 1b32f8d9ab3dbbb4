"""One model on the Hugging Face Hub, through the cache that it shares with other programs.

The cache is read first, and the Hub's client is imported only if that is not enough. So a cached
model starts at once, with or without a network, and stays at the commit that is cached.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from errno import EACCES, EDQUOT, ENOSPC, EROFS
from functools import cached_property
from pathlib import Path

from huggingface_hub import constants

from brim.errors import SetupError

_TIMEOUT_S = 15
_CACHED_TIMEOUT_S = 2  # when there is a snapshot to fall back on
_END = "\n/"  # of a whole listing: no file has that name


def _remember(path: Path, text: str) -> None:
    with suppress(OSError):  # a cache may be read-only
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.{os.getpid()}")
        draft.write_text(text, "utf-8")
        draft.replace(path)


def _recall(path: Path) -> str:
    """After a crash, what a cache holds may be anything."""
    try:
        return path.read_text("utf-8")
    except (OSError, ValueError):
        return ""


class HubModel:
    def __init__(self, name: str, revision: str, token: str | None, cache: str | None) -> None:
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.+-]*)*", revision):
            raise SetupError(f"--revision {revision!r} is not a branch, a tag or a commit.")
        self.name, self._revision, self._token = name, revision, token
        self._cache = Path(cache or constants.HF_HUB_CACHE).expanduser()
        self._home = self._cache / f"models--{name.replace('/', '--')}"
        ref = _recall(self._home / "refs" / revision).strip()
        self._commit = next((x for x in (ref, revision) if re.fullmatch("[0-9a-f]{40}", x)), "")

    @property
    def folder(self) -> Path:
        return self._home / "snapshots" / self._commit

    def find(self, name: str) -> Path | None:
        if self._commit and (self.folder / name).is_file():
            return self.folder / name
        if (self._home / ".no_exist" / self._commit / name).exists() or name not in self.names:
            return None
        return self.download(name)

    def download(self, name: str, again: bool = False) -> Path:
        from huggingface_hub import hf_hub_download

        with self._explained(f"Cannot download {name} of {self.name}"):
            hf_hub_download(
                self.name,
                name,
                revision=self._commit,
                token=self._token,
                cache_dir=self._cache,
                force_download=again,
            )
        return self.folder / name

    @cached_property
    def names(self) -> list[str]:
        """The commit's files. If the Hub cannot say, those that are cached."""
        if (listing := _recall(self._listing)).endswith(_END):
            return listing.removesuffix(_END).splitlines()
        cached = [path.name for path in self.folder.glob("*") if path.is_file()]
        try:
            return self._ask_for_names(_CACHED_TIMEOUT_S if cached else _TIMEOUT_S)
        except SetupError:
            if not cached:
                raise
            return cached

    @property
    def _listing(self) -> Path:
        return self._home / "brim" / f"{self._commit}.files"

    def _ask_for_names(self, timeout_s: int) -> list[str]:
        from huggingface_hub import model_info

        with self._explained(
            f"{self.name} is not a folder or in the cache, and looking it up failed"
        ):
            revision = self._commit or self._revision
            info = model_info(self.name, revision=revision, token=self._token, timeout=timeout_s)
        if not self._commit:
            self._commit = str(info.sha)
            _remember(self._home / "refs" / self._revision, self._commit)
        names = [sibling.rfilename for sibling in info.siblings or ()]
        _remember(self._listing, "\n".join(names) + _END)
        return names

    @contextmanager
    def _explained(self, failure: str) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError:
            raise SetupError(
                f"{self.name} is gated. Accept its terms at {constants.ENDPOINT}/{self.name}, then "
                "give a token of that account in HF_TOKEN or --hf-token."
            ) from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise SetupError(
                f"{self.name} is neither a folder nor a model on the Hugging Face Hub. Check its "
                "spelling; a private model also needs HF_TOKEN or --hf-token."
            ) from None
        except errors.RevisionNotFoundError:
            raise SetupError(f"{self.name} has no --revision {self._revision}.") from None
        except Exception as error:  # the client's HTTP library differs between its versions
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            if getattr(error, "errno", None) in (ENOSPC, EDQUOT, EROFS, EACCES):
                reason += f". Make {self._cache} writable, with room, or set --download-dir."
            raise SetupError(f"{failure} (Hugging Face Hub): {reason}") from None
