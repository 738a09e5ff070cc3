"""Reading ranges of objects in S3, GCS and Azure through obstore, which takes a fifth of fsspec's CPU for a request.

fsspec still lists and writes, and `bucket_access` takes obstore's endpoint and credentials from it. A process tries
them on a bucket once. If they do not serve, as with client certificates or an old kind of signature, it says so, and
the bucket is read through fsspec like any other URL.
"""

import asyncio
import functools
import importlib.machinery
import importlib.util
import os
import re
import shutil
import sys
import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from shardmill.base.arrays import ranges
from shardmill.base.faults import explain
from shardmill.base.heartbeat import say
from shardmill.base.retries import timeout_seconds
from shardmill.base.threads import interruptibly
from shardmill.storage.bucket_access import ACCESS_OF, Access
from shardmill.storage.remote import LARGEST_REQUEST, filesystem, is_gcs, request

_OBJECT = re.compile(r"((?:s3a?|gc?s|abfss?|az)://([^/@:]+)(?:@[^/]+)?)/(.+)")
_UNUSUAL_KEY = re.compile(r"(^|/)\.{0,2}(/|$)|[\x00-\x1f\x7f?#]")  # obstore refuses it, or fsspec reads a version in it
_RENEWED_AFTER = 60  # seconds. The clients renew their credentials five minutes or more before they expire
_OUTSIDE_THE_OBJECT = 416
_INNER_RETRIES = 5


class ObjectRange(NamedTuple):
    """A range of an object, with what the same response says of the whole object."""

    data: bytes  # cut short where the object ends
    object_size: int
    stamp: str  # the ETag or, on GCS, the generation
    modified: float


class StoreRefusal(Exception):
    """A store's answer with an error status. obstore gives the status and the store's error code only as text."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message, status)
        code = re.search(r"<Code>(\w+)</Code>", message)
        self.status, self.error_code = status, code[1] if code else str(status)

    def __str__(self) -> str:
        return str(self.args[0])


def is_read_by_obstore(url: str, stamp: str = "") -> bool:
    """Whether `read_object` takes this URL. Once it does, it always will in this process.

    Format version 2 knew an object on GCS by an ETag that only gcsfs gets to see. Give the `stamp` that is expected.
    """
    found = _OBJECT.fullmatch(url)
    if not found or _UNUSUAL_KEY.search(found[3]) or (is_gcs(url) and stamp and not stamp.isdecimal()):
        return False
    bucket = _client().buckets[found[1]]
    return bool(bucket.store or request("Opening", url, lambda: bucket.current_store(url, found[2], found[3])))


def read_object(url: str, start: int, stop: int) -> list[ObjectRange]:
    """Fetch a range that is not empty, with retries. Gives the answer to each request, of up to 16 MiB."""
    found = _OBJECT.fullmatch(url)
    assert found
    root, name, key = found.groups()

    def attempt(first: int, end: int) -> ObjectRange:
        store = _client().buckets[root].current_store(url, name, key)
        data, meta = interruptibly(functools.partial(_get, store, key, first, end))
        if len(data) != max(min(end, meta["size"]) - first, 0):
            raise ConnectionError(f"it sent {len(data):,} bytes for a range of {end - first:,}")
        stamp = meta["version" if is_gcs(url) else "e_tag"] or ""
        return ObjectRange(data, meta["size"], stamp.strip('"'), meta["last_modified"].timestamp())

    return [request("Reading", url, functools.partial(attempt, *part)) for part in ranges(start, stop, LARGEST_REQUEST)]


def _get(store: Any, key: str, start: int, stop: int) -> tuple[bytes, dict[str, Any]]:
    try:
        answer = _call("get", store, key, options={"range": (start, stop)})
    except StoreRefusal as refusal:
        if refusal.status != _OUTSIDE_THE_OBJECT:
            raise
        return b"", _call("head", store, key)
    meta = answer.meta
    try:
        return answer.bytes().to_bytes(), meta
    except _client().obstore.exceptions.BaseError as error:
        raise _translated(error) from None


def _call(function: str, store: Any, key: str, **options: Any) -> Any:
    obstore = _client().obstore
    try:
        return getattr(obstore, function)(store, key, **options)
    except (obstore.exceptions.BaseError, FileNotFoundError) as error:
        raise _translated(error) from None


def _translated(error: Exception) -> Exception:
    """One of obstore's errors in the form that `base.faults` reads, without the query of a URL, which may be secret."""
    message = re.sub(r"\?\S+", "", str(error).partition("\n\nDebug source")[0])
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(message)
    if status := re.search(r"non-2xx status code: (\d{3})", message):
        return StoreRefusal(message, int(status[1]))
    return (TimeoutError if "kind: Timeout" in str(error) else ConnectionError)(message)


@dataclass
class _Bucket:
    """One process's client for one bucket."""

    store: Any = None  # None until a trial has succeeded
    made_from: tuple[Access, float] | None = None  # and the timeout
    renewed_at: float = 0
    has_complained: bool = False

    def current_store(self, url: str, name: str, key: str) -> Any:
        """obstore's store with credentials that are still good, or None if obstore cannot read this bucket."""
        timeout = timeout_seconds()
        if abs(time.time() - self.renewed_at) > _RENEWED_AFTER or (self.made_from and self.made_from[1] != timeout):
            access = _access_for(url, name, key)
            if access and (access, timeout) != self.made_from:
                self._connect(access, timeout, url, key)
            self.renewed_at = time.time()
        return self.store

    def _connect(self, access: Access, timeout: float, url: str, key: str) -> None:
        try:
            store = _new_store(access, timeout)
            if not self.store:
                interruptibly(functools.partial(_call, "head", store, key))
        except Exception as error:
            if self.store:
                raise
            filesystem(url).info(url)  # this raises if fsspec does no better
            if not self.has_complained:
                self.has_complained = True
                say(f"obstore cannot read {url}, so its bucket is read through fsspec, more slowly: {explain(error)}")
        else:
            self.store, self.made_from = store, (access, timeout)


def _access_for(url: str, name: str, key: str) -> Access | None:
    from fsspec.asyn import get_loop, sync

    fs = filesystem(url)
    if not (access_of := ACCESS_OF.get(type(fs).__module__.partition(".")[0])):
        return None

    async def ask() -> Access:
        async with asyncio.timeout(timeout_seconds()):
            return await access_of(fs, name, key)

    access: Access = sync(get_loop(), ask)
    return access


def _new_store(access: Access, timeout: float) -> Any:
    """With a provider or with no signature at all, obstore never asks a metadata address for credentials."""
    limit = timedelta(seconds=timeout)
    options = {"allow_http": True, "timeout": limit, "connect_timeout": limit} | access.client_options
    if access.ca_bundle:
        options["root_certificate"] = Path(access.ca_bundle).read_bytes()
    backoff = {"init_backoff": limit / 600, "max_backoff": limit / 12, "base": 3}
    return getattr(_client().obstore._store, access.store_class)(
        **access.config,
        skip_signature=access.credentials is None,
        credential_provider=lambda: (access.credentials or {}) | {"expires_at": None},
        client_options=options,
        retry_config={"max_retries": _INNER_RETRIES, "retry_timeout": limit, "backoff": backoff},
    )


class _Client:
    """One process's obstore, and its buckets by their URLs."""

    def __init__(self) -> None:
        self.buckets, self._loading = defaultdict[str, _Bucket](_Bucket), threading.Lock()
        self._obstore: Any = None

    @property
    def obstore(self) -> Any:
        with self._loading:
            self._obstore = self._obstore or _load_obstore()
        return self._obstore


# A forked child adds its own, and keeps its parent's: to drop them would need the threads that it lacks.
_clients = [_Client()]
os.register_at_fork(after_in_child=lambda: _clients.append(_Client()))


def _client() -> _Client:
    return _clients[-1]


def _load_obstore() -> Any:
    """A copy of obstore's compiled module that is this process's alone.

    The module starts its threads once. They do not survive a fork, so a DataLoader's worker would wait for them for
    ever, whether we or the user's own code had started them. A library that is loaded from another file starts afresh.
    """
    package = importlib.util.find_spec("obstore")
    found = package and importlib.machinery.PathFinder.find_spec("_obstore", package.submodule_search_locations)
    if not (found and found.origin):
        raise ImportError("obstore is not installed")
    copy = os.memfd_create("obstore")  # never closed, since a library is known by its path
    with open(found.origin, "rb") as original, open(copy, "wb", closefd=False) as file:
        shutil.copyfileobj(original, file)
    loader = importlib.machinery.ExtensionFileLoader("_obstore", f"/proc/self/fd/{copy}")
    users_own = {name: sys.modules.get(name) for name in ("obstore._store", "obstore.exceptions")}
    module = loader.create_module(importlib.machinery.ModuleSpec("_obstore", loader, origin=loader.path))
    loader.exec_module(module)  # this enters the copy's submodules under those two names
    for name, own in users_own.items():
        del sys.modules[name]
        sys.modules.update({name: own} if own else {})
    return module
