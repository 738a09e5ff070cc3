"""Loaders on a store that fails, or whose objects are replaced."""

import io
import os
import threading
import time
from itertools import count, islice

import numpy as np
import pytest
import torch
from werkzeug import Response

import shardmill
from shardmill import DataError
from shardmill.base.errors import MachineError
from shardmill.loaders import ResumableLoader, TarSamples, TokenWindows
from shardmill.storage.remote import filesystem
from tests.cluster.servers import s3_error, serving
from tests.helpers import HERE, arrays_in, write_tar
from tests.loaders.streaming.bucket import LARGE, MARKS, REMOTE, wait_until_quiet

pytestmark = MARKS


def test_passing_faults_are_retried(local, s3, monkeypatch):
    monkeypatch.setenv("SHARDMILL_PATIENCE", "6")
    there, here = (TokenWindows(f"{place}/ids/0.npy", 2048) for place in (REMOTE, local))
    loader, faults, numbers = ResumableLoader(there, 8, **LARGE), ["throttle", "cut", "reset", None], count()
    s3.fault = lambda request: faults[number % 4] if (number := next(numbers)) < 7 else None
    assert all(map(torch.equal, islice(loader, 40), ResumableLoader(here, 8, **LARGE)))
    assert next(numbers) > 10


@pytest.mark.parametrize("fault", ["forbidden", "cut", "silent"])
def test_a_lasting_fault_names_the_object_and_loses_no_batch(local, s3, monkeypatch, fault):
    there, here = (TokenWindows(f"{place}/ids/0.npy", 2048) for place in (REMOTE, local))
    loader, released = ResumableLoader(there, 8, **LARGE), threading.Event()
    answers = {"forbidden": lambda: s3_error("AccessDenied", 403), "cut": lambda: "cut", "silent": released.wait}
    s3.fault = lambda request: answers[fault]()
    with monkeypatch.context() as patch, pytest.raises(MachineError, match=f"{REMOTE}/ids/0.npy"):
        patch.setenv("SHARDMILL_PATIENCE", "0.3")
        next(iter(loader))
    s3.fault = lambda request: None
    released.set()
    assert torch.equal(next(iter(loader)), next(iter(ResumableLoader(here, 8, **LARGE))))


def test_an_outage_that_the_cache_covers_does_no_harm(local, s3):
    there, here = (TokenWindows(f"{place}/ids/0.npy", 2048) for place in (REMOTE, local))
    pairs, refused = zip(*(ResumableLoader(own, 8, **LARGE) for own in (there, here)), strict=True), []
    next(pairs)
    wait_until_quiet()
    s3.fault = lambda request: refused.append(request) or s3_error("AccessDenied", 403)
    while not refused:
        next(pairs)
        wait_until_quiet()
    s3.fault = lambda request: None
    assert all(torch.equal(*pair) for pair in islice(pairs, 30))


def test_a_replaced_tar_is_refused_and_a_new_index_gets_no_old_pages(s3, tmp_path):
    def upload(text):
        tar = write_tar(tmp_path / "a.tar", [(f"{n}.txt", text * 20_000) for n in range(4)])
        filesystem(s3.url).put_file(str(tar), f"{s3.url}/a.tar")

    upload(b"a")
    shardmill.index(f"{s3.url}/a.tar", out=tmp_path / "index", **HERE)
    in_place, by_root = TarSamples(tmp_path / "index"), TarSamples(tmp_path / "index", root=s3.url)
    assert in_place[0]["txt"] == by_root[0]["txt"] == b"a" * 20_000
    upload(b"b")  # of the same size, and with the same headers
    for samples in (in_place, by_root, TarSamples(tmp_path / "index")):
        with pytest.raises(DataError, match="a.tar was replaced.*pass root="):
            list(ResumableLoader(samples, 1, evaluate=True))
    shardmill.index(f"{s3.url}/a.tar", out=tmp_path / "new", **HERE)
    for samples in (TarSamples(tmp_path / "new"), TarSamples(tmp_path / "index", root=s3.url)):
        assert [sample["txt"] for sample in samples] == [b"b" * 20_000] * 4
    with pytest.raises(DataError, match="elsewhere/a.tar does not exist.*pass root="):
        TarSamples(tmp_path / "index", root=f"{s3.url}/elsewhere")


def test_a_file_that_nothing_vouches_for_is_not_taken_from_an_earlier_run():
    def serve(value):
        np.save(file := io.BytesIO(), np.full(99, value, "u2"))
        files["data"] = file.getvalue()

    def answer(environ, start_response):
        response = Response(files["data"], mimetype="application/octet-stream")
        return response.make_conditional(environ, True, len(files["data"]))(environ, start_response)

    files = {}
    with serving(answer) as url:
        for value in (1, 2):
            serve(value)
            assert TokenWindows(f"{url}/ids.npy", 3)[5].tolist() == [value] * 4


def test_an_array_may_be_written_again_but_not_replaced(local, s3):
    store = filesystem(s3.url)
    store.put(f"{local}/tokens/", s3.url, recursive=True)
    there, here = TokenWindows(s3.url, 64), TokenWindows(local / "tokens", 64)
    ids = {path: path.read_bytes() for path in sorted(arrays_in(local / "tokens"), key=os.path.getsize)[-2:]}

    def upload(change):
        for path, data in ids.items():
            store.pipe_file(f"{s3.url}/{path.relative_to(local / 'tokens')}", change(data))

    time.sleep(1)  # S3 tells the time in seconds
    upload(bytes)
    assert torch.equal(there[0], here[0])
    for change, message in ((lambda data: data[:-2] + b"\1\0", "was replaced"), (lambda data: data[:99], "cut or")):
        upload(change)
        for row in (300, -1):  # in an object that has been read, and in one that has not
            with pytest.raises(DataError, match=f"{s3.url}/arrays.*{message}"):
                there[row]
