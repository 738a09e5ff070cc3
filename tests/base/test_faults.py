import errno
import io
import lzma
import random
import socket
import sqlite3
import ssl
import subprocess
import urllib.error
import zlib

import botocore.exceptions
import pyarrow as pa
import pytest
import requests
from s3fs.errors import translate_boto_error

from shardmill import DataError, MachineError, UsageError
from shardmill.base.errors import DamagedData
from shardmill.base.faults import Fault, machine_fault, retry_after_seconds
from shardmill.base.retries import Backoff, RetryableFailure, timeout_seconds
from shardmill.storage import remote


def answered(status, **headers):
    response = requests.Response()
    response.status_code = status
    response.headers.update({name.replace("_", "-"): value for name, value in headers.items()})
    return requests.HTTPError(response=response)


class HttpError(Exception):
    """As gcsfs defines it."""

    def __init__(self, code):
        super().__init__(f"The store says no, {code}")
        self.code = code


def from_s3(code, status):
    """As s3fs raises it."""
    response = {"Error": {"Code": code, "Message": "No"}, "ResponseMetadata": {"HTTPStatusCode": status}}
    return translate_boto_error(botocore.exceptions.ClientError(response, "HeadObject"))


@pytest.mark.parametrize(
    ("error", "fault"),
    [
        (MemoryError(), Fault.TRANSIENT),
        (pa.ArrowMemoryError("malloc of size 9 failed"), Fault.TRANSIENT),
        (OSError("ZSTD decompression failed: Allocation error : not enough memory"), Fault.TRANSIENT),
        (zlib.error("Error -4 while decompressing data"), Fault.TRANSIENT),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), Fault.TRANSIENT),
        (TimeoutError(), Fault.TRANSIENT),
        (ConnectionResetError(), Fault.TRANSIENT),
        (socket.gaierror(-3, "Temporary failure"), Fault.TRANSIENT),
        (ssl.SSLEOFError(), Fault.TRANSIENT),
        (requests.ReadTimeout(), Fault.TRANSIENT),
        (botocore.exceptions.EndpointConnectionError(endpoint_url="x"), Fault.TRANSIENT),
        (OSError(errno.EIO, "I/O"), Fault.TRANSIENT),
        (OSError(errno.ESTALE, "NFS"), Fault.TRANSIENT),
        (OSError(errno.EMFILE, "files"), Fault.TRANSIENT),
        (answered(429), Fault.TRANSIENT),
        (answered(503), Fault.TRANSIENT),
        (ExceptionGroup("two", [ValueError(), TimeoutError()]), Fault.TRANSIENT),
        (subprocess.CalledProcessError(-9, "ffmpeg"), Fault.TRANSIENT),
        (sqlite3.OperationalError("database is locked"), Fault.TRANSIENT),
        (OSError("libx.so: cannot open shared object file"), Fault.PERMANENT),
        (subprocess.CalledProcessError(1, "ffmpeg"), None),
        (answered(401), Fault.PERMANENT),
        (botocore.exceptions.NoCredentialsError(), Fault.PERMANENT),
        (PermissionError(), Fault.PERMANENT),
        (ModuleNotFoundError("x"), Fault.PERMANENT),
        (OSError(errno.ENOSPC, "full"), Fault.PERMANENT),
        (HttpError(401), Fault.PERMANENT),
        (OSError("Forbidden: bucket/a.jsonl\nThe caller has no access"), Fault.PERMANENT),
        *((HttpError(code), Fault.TRANSIENT) for code in (429, 500, 503)),
        (from_s3("400", 400), Fault.PERMANENT),
        (from_s3("ExpiredToken", 400), Fault.PERMANENT),
        (from_s3("TokenRefreshRequired", 400), Fault.PERMANENT),
        (from_s3("RequestTimeout", 400), Fault.TRANSIENT),
        (from_s3("KeyTooLongError", 400), None),
        (HttpError(410), None),
        (answered(400), None),
        (answered(404), None),
        (urllib.error.HTTPError("x", 410, "Gone", {}, io.BytesIO()), None),
        (OSError("Invalid data stream"), None),
        (lzma.LZMAError("Corrupt input data"), None),
        (pa.ArrowInvalid("Parquet magic bytes not found"), None),
        (ValueError("invalid literal for int(): 'out of memory'"), None),
        (KeyError("timeout"), None),
        (DataError("the row is bad"), None),
        (DamagedData("ids.npy is damaged"), Fault.PERMANENT),
        (ExceptionGroup("wrapped", [DamagedData("ids.npy is damaged")]), Fault.PERMANENT),
    ],
    ids=lambda value: type(value).__name__,
)
def test_whose_fault(error, fault):
    assert machine_fault(error) is fault


@pytest.mark.parametrize(
    ("names", "fault"),
    [
        ("NetworkXError NetworkXNoPath NeuralNetworkError ConnectedComponentsError TransportModeError", None),
        ("ProxyLabelError VideoUnavailable ForbiddenWordError CredentialInTextError InvalidURLError", None),
        ("NetworkError APIConnectionError APITimeoutError ReadTimeout TimeoutExpired RateLimitError", Fault.TRANSIENT),
        ("ThrottlingException ServiceUnavailable ConnectionClosed RemoteProtocolError AioRpcError", Fault.TRANSIENT),
        (
            "AuthenticationError Unauthenticated PermissionDeniedError Forbidden DefaultCredentialsError",
            Fault.PERMANENT,
        ),
    ],
)
def test_a_class_is_judged_by_what_its_name_is_about(names, fault):
    verdicts = {name: machine_fault(type(name, (Exception,), {})()) for name in names.split()}
    assert verdicts == dict.fromkeys(verdicts, fault)


def test_a_wrapped_fault_counts_and_one_that_a_caller_was_handling_does_not():
    def wrapping():
        try:
            raise TimeoutError
        except TimeoutError:
            raise RuntimeError("no answer") from None

    def fault_of(call):
        try:
            call()
        except Exception as error:
            return machine_fault(error)

    def without_the_package(divisor):
        try:
            raise ImportError
        except ImportError:
            if divisor is None:
                raise RuntimeError("install it") from None
            return 1 / divisor

    assert fault_of(wrapping) is Fault.TRANSIENT
    assert [fault_of(lambda d=d: without_the_package(d)) for d in (None, 0)] == [Fault.PERMANENT, None]
    try:
        raise TimeoutError
    except TimeoutError:
        assert fault_of(lambda: int("x")) is None


def test_pauses_grow_and_end():
    backoff, failure = Backoff("Reading x"), RetryableFailure("a reset")
    assert [backoff.after(failure) for _ in range(3)] == [1, 4, 16]
    with pytest.raises(MachineError, match="Reading x failed 4 times. The last time: a reset"):
        backoff.after(failure)


def test_a_rate_limit_is_waited_out_as_asked_for_up_to_an_hour():
    assert retry_after_seconds(answered(429, Retry_After="7")) == 7
    assert retry_after_seconds(answered(503, RateLimit='"api";r=12;t=55')) is None
    backoff, failure = Backoff("Reading x"), RetryableFailure.of(answered(429, RateLimit='"resolvers";r=0;t=299'))
    assert [backoff.after(failure) for _ in range(12)] == [300] * 12
    with pytest.raises(MachineError, match="rate limit"):
        backoff.after(failure)


@pytest.mark.parametrize("value", ["0", "soon", "inf"])
def test_a_timeout_that_is_no_time_is_refused(monkeypatch, value):
    monkeypatch.setenv("SHARDMILL_PATIENCE", value)
    with pytest.raises(UsageError, match="SHARDMILL_PATIENCE"):
        timeout_seconds()


def test_a_remote_file_gives_its_bytes_whatever_it_was_told_to_expect(monkeypatch):
    monkeypatch.setattr(remote, "LARGEST_REQUEST", 64)
    rng = random.Random(0)
    data = rng.randbytes(500)
    for _ in range(300):
        file = remote.RemoteFile(lambda start, stop: data[start:stop], len(data), rng.randint(1, 50))
        file.expect((start, start + rng.randint(0, 200)) for start in rng.sample(range(-5, 520), rng.randint(0, 6)))
        for _ in range(20):
            start, size = file.seek(rng.randint(0, 510)), rng.randint(0, 150)
            assert file.read(size) == data[start : start + size]
