"""Gives the objects of a store, such as `s3://bucket/run`, those methods of `Path` that a store can serve.

Every request goes through `fsspec`, and is tried again while the store is away. A store that does not answer is an
error, and never a missing file: `fsspec`'s own `isfile` and `glob` would take it for one, and a run would start afresh.
"""

import errno
import os
import re
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from fnmatch import fnmatchcase
from functools import cache
from glob import has_magic
from multiprocessing.pool import ThreadPool
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar

from megasp.errors import ConfigError

_URL = re.compile(r"([A-Za-z][\w+.:-]+)://(.*)", re.DOTALL)
# A password, a token in the place of a user's name, or a signed query. Azure writes `container@account`.
_CREDENTIALS = re.compile(r"([A-Za-z][\w+.:-]+):/+(?:[^/]*:.*@|.*\?.*=)|(https?):/+[^/]*@", re.DOTALL)
_SECRET_VARIABLE = re.compile("KEY|SECRET|TOKEN|PASSWORD|CREDENTIAL|CONNECTION_STRING", re.IGNORECASE)
_SECRET_TEXT = re.compile(r"(?<=\?)\S+=\S+|(?<=Credential=)\S+|(?<=Signature=)\S+|(?<=Bearer )\S+")
_LASTING_ERRORS = (FileNotFoundError, PermissionError, ValueError, TypeError, ImportError, NotImplementedError)
_LASTING_CODES = (errno.EINVAL, errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EISDIR, errno.ENOTDIR)
_PATIENCE_SECONDS = 300.0  # With a store that has answered. It is half of the ranks' default wait for each other.
_FIRST_PATIENCE_SECONDS = 20.0  # Before that, the address is more likely to be wrong.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 8.0
_THREADS = 8
_RANGE_BYTES = 2**24  # A long read is cut into ranges, since one connection is slow.

T = TypeVar("T")
R = TypeVar("R")

# The hub limits the rate of requests, and only its listings tell a file's version. So its client keeps them, which is
# sound because nothing is written there. It fills them entry by entry, so one thread at a time may look.
_HUB, _hub_listings = "hf", threading.Lock()
_WEB = ("http", "https")
_answering: set[str] = set()  # The schemes whose last request was answered.


class Stat(NamedTuple):
    """What `Url.stat` tells of an object."""

    st_size: int


class Url:
    """An object in a store, or a folder, which exists for as long as some object's name begins with it.

    An object appears whole or not at all. There are no appends and no locks, and a rename is a copy.
    """

    def __init__(self, scheme: str, key: str | PurePosixPath) -> None:
        self.scheme, self.key = scheme, PurePosixPath(key)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.key}"

    def __repr__(self) -> str:
        return f"Url({self.scheme!r}, {str(self.key)!r})"

    def __bytes__(self) -> bytes:
        return os.fsencode(str(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Url) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __truediv__(self, name: str) -> "Url":
        return Url(self.scheme, self.key / name)

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def suffix(self) -> str:
        return self.key.suffix

    @property
    def parent(self) -> "Url":
        """The folder above. A bucket is its own, as `/` is."""
        return Url(self.scheme, self.key.parent) if len(self.key.parts) > 1 else self

    def with_name(self, name: str) -> "Url":
        return Url(self.scheme, self.key.with_name(name))

    def with_suffix(self, suffix: str) -> "Url":
        return Url(self.scheme, self.key.with_suffix(suffix))

    def resolve(self) -> "Url":
        return self

    # Looking

    def exists(self) -> bool:
        return self._type() is not None

    def is_file(self) -> bool:
        return self._type() == "file"

    def is_dir(self) -> bool:
        return self._type() == "directory"

    def stat(self) -> Stat:
        return Stat(self._request("info")["size"])

    def version(self) -> str:
        """Return a text that changes whenever the object is written."""
        if self.scheme not in _WEB:
            return self._request("ukey")
        info = self._request("info")  # There, `ukey` is a hash of the URL alone.
        return str([info.get(key) for key in ("size", "ETag", "Last-Modified")])

    def sizes(self) -> dict[str, int | None]:
        """Return the size of each object in this folder by its name, with None for a folder. It takes one listing."""
        try:
            entries = self._request("ls", detail=True)
        except FileNotFoundError:
            return {}
        own = _file_system(self.scheme, os.getpid())._strip_protocol(str(self))
        return {
            PurePosixPath(entry["name"]).name: None if entry["type"] == "directory" else entry["size"]
            for entry in entries
            if entry["name"].rstrip("/") != own  # Some tools mark a folder with an empty object of its name.
        }

    def iterdir(self) -> Iterator["Url"]:
        return (self / name for name in self.sizes())

    def glob(self, pattern: str) -> Iterator["Url"]:
        """Yield the objects and folders that match `pattern`, in which `**` stands for any depth of folders."""
        first, _, rest = pattern.partition("/")
        if rest and not has_magic(first):
            yield from (self / first).glob(rest)
            return
        if first == "**":
            yield from self.glob(rest or "*")
        for name, size in self.sizes().items():
            if first == "**" and size is None:
                yield from (self / name).glob(pattern)
            elif first != "**" and fnmatchcase(name, first):
                if not rest:
                    yield self / name
                elif size is None:
                    yield from (self / name).glob(rest)

    def files(self) -> Iterator[str]:
        """Yield the path from this folder to each object in it, at any depth."""
        for name, size in self.sizes().items():
            yield from [name] if size is not None else (f"{name}/{inner}" for inner in (self / name).files())

    # Reading and writing

    def read_bytes(self) -> bytes:
        return self._request("cat_file")

    def read_text(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return self.read_bytes().decode(encoding, errors)

    def read_range(self, start: int, stop: int) -> bytearray:
        """Return the bytes from `start` up to `stop`, or up to the object's end."""

        def read(first: int) -> bytes:
            return self._request("cat_file", start=first, end=min(first + _RANGE_BYTES, stop))

        return bytearray().join(in_parallel(read, range(start, stop, _RANGE_BYTES)))

    def write_bytes(self, content: bytes) -> None:
        self._check_writable()
        self._request("pipe_file", content)

    def download(self, target: Path) -> None:
        _patiently(self, lambda store: store.get_file(str(self), str(target)))

    def upload(self, source: Path) -> None:
        self._check_writable()
        _patiently(self, lambda store: store.put_file(str(source), str(self)))

    def copy(self, target: "Url") -> None:
        """Copy this object to `target`, within the store."""
        self._request("cp_file", str(target))

    def unlink(self, missing_ok: bool = True) -> None:
        """Remove this object. A missing one is never an error, since a first try may have removed it."""
        self._check_writable()
        with suppress(FileNotFoundError):
            self._request("rm_file")

    def remove_tree(self) -> None:
        """Remove this folder and all that it holds."""
        in_parallel(Url.unlink, [self / name for name in self.files()])
        # Some stores have real folders, which outlive their files. `rm` would take a name with `*` for a pattern.
        if self.is_dir() and not has_magic(str(self)):
            with suppress(FileNotFoundError):
                self._request("rm", recursive=True)

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """Do nothing, since a folder appears with its first object. No bucket is ever made."""

    def _type(self) -> str | None:
        try:
            return self._request("info")["type"]
        except FileNotFoundError:
            return None

    def _request(self, method: str, *arguments: Any, **options: Any) -> Any:
        with _hub_listings if self.scheme == _HUB else nullcontext():
            return _patiently(self, lambda store: getattr(store, method)(str(self), *arguments, **options))

    def _check_writable(self) -> None:
        if self.scheme in (_HUB, *_WEB):
            raise ConfigError(
                f"Cannot write {self}, since megasp only reads {self.scheme}:// URLs. Use a disk or a bucket."
            )


Place = Path | Url


def place(name: str | Place) -> Place:
    """Return the URL or the path that `name` spells. It sends no request."""
    if not isinstance(name, str):
        return name
    refuse_credentials(name)
    if not (url := _URL.fullmatch(name)):
        return Path(name)
    scheme, key = url[1].lower(), PurePosixPath(url[2])
    if scheme == "file":
        return Path(key)
    if not key.name or ".." in key.parts:
        raise ConfigError(f"{name} names no place in a store. Write it as in {scheme}://bucket/folder, with no `..`.")
    return Url(scheme, key)


def refuse_credentials(name: str) -> None:
    """Refuse a URL that holds a credential, without repeating it. Names go into logs and into the run's records."""
    if found := _CREDENTIALS.search(name):
        raise ConfigError(
            f"This {found[1] or found[2]}:// URL holds a credential, which would reach the log. Leave it out, and give "
            "it in the environment, as with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )


def in_parallel(request: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Return the result of `request` for each item. The threads are daemons, so Ctrl-C waits for no transfer."""
    items = list(items)
    if len(items) < 2:
        return list(map(request, items))
    with ThreadPool(min(_THREADS, len(items))) as pool:
        return list(pool.imap(request, items))


@cache
def _file_system(scheme: str, process: int) -> Any:
    """Return the client for `scheme`. It is by `process`, since its connections do not survive a fork."""
    import fsspec

    try:
        # Other ranks write too, so a listing that was kept would be stale.
        return fsspec.filesystem(scheme, use_listings_cache=scheme == _HUB, skip_instance_cache=True)
    except ImportError as error:
        raise ConfigError(f"{scheme}:// URLs need another package: {error}.") from None
    except ValueError as error:
        raise ConfigError(f"{scheme}:// is no store that fsspec can open ({_redacted(error)}).") from None


def _patiently(url: Url, request: Callable[[Any], R]) -> R:
    """Call `request` with the store's client, again and again while the fault may pass. Raise only `OSError`s."""
    store, pause, first_failure = _file_system(url.scheme, os.getpid()), _FIRST_PAUSE_SECONDS, None
    patience = _PATIENCE_SECONDS if url.scheme in _answering else _FIRST_PATIENCE_SECONDS
    while True:
        try:
            result = request(store)
        except Exception as error:  # Each store's client has errors of its own.
            fault, is_missing, may_pass = _redacted(error), isinstance(error, FileNotFoundError), _may_pass(error)
        else:
            _answering.add(url.scheme)
            return result
        # These are raised outside the handler, so that no traceback shows the client's own error.
        if is_missing:
            _answering.add(url.scheme)
            raise FileNotFoundError(f"{url} does not exist ({fault})")
        if not may_pass:
            raise OSError(
                f"The request for {url} has failed ({fault}). Check the URL, the credentials and their rights"
            )
        if first_failure is None:
            first_failure = time.monotonic()
            warnings.warn(f"The {url.scheme}:// store does not answer. Trying for {patience:.0f} s.", stacklevel=1)
        if time.monotonic() - first_failure >= patience:
            _answering.discard(url.scheme)  # The clean-up that follows must not wait as long again.
            raise OSError(f"The store of {url} has not answered for {patience:.0f} s ({fault}). Check its address")
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def _may_pass(error: Exception) -> bool:
    """Tell an outage from a refusal. An error of unknown kind counts as an outage, which costs only time."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    is_refusal = status in (400, 401, 403) or re.search("Credential|Offline", type(error).__name__)
    return not (is_refusal or isinstance(error, _LASTING_ERRORS) or getattr(error, "errno", None) in _LASTING_CODES)


def _redacted(error: Exception) -> str:
    """Return the first line of a client's error, without the credentials that it may quote."""
    text = str(error).strip()
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value.strip()) > 3:
            text = text.replace(value.strip(), "***")
    return _SECRET_TEXT.sub("***", text).partition("\n")[0].rstrip(".") or type(error).__name__
