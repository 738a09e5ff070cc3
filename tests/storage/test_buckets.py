"""obstore reads S3, GCS and Azure with the endpoint and the credentials of the real s3fs, gcsfs and adlfs."""

import base64
import datetime
import json
import os
import random
import signal
import subprocess
import sys
import threading
import types

import fsspec
import pytest
from werkzeug import Request, Response
from werkzeug.serving import make_ssl_devcert

from shardmill import DataError, MachineError
from shardmill.storage import buckets
from shardmill.storage.cached import CachedSource, Opening
from shardmill.storage.files import Source
from tests.cluster.servers import s3_error, serving
from tests.cluster.test_remote_inputs import put

DATA = random.Random(0).randbytes(100_000)
KEY = "a b+c%20é/=&.bin"


@pytest.fixture
def configure(monkeypatch, tmp_path):
    """Gives a function that sets fsspec's configuration for a scheme. No client of an earlier test remains."""

    def forget_clients():
        buckets._client().buckets.clear()
        for scheme in ("s3", "gs", "az"):
            if scheme in fsspec.registry:
                fsspec.registry[scheme].clear_instance_cache()

    def configure(scheme, **options):
        monkeypatch.setitem(fsspec.config.conf, scheme, options)
        forget_clients()

    monkeypatch.setenv("SHARDMILL_CACHE", str(tmp_path))
    yield configure
    forget_clients()


@pytest.fixture
def stored(s3):
    """An object on S3. `s3.ranges` are the requests for its ranges."""
    source, s3.ranges = Source(put(f"{s3.url}/{KEY}", DATA), len(DATA)), []
    s3.fault = lambda request: s3.ranges.append(request) if request.range else None
    return source


def is_from_obstore(request):
    return request.user_agent.string.startswith("object_store")


def test_a_range_is_one_request_by_obstore(s3, stored, monkeypatch):
    monkeypatch.setattr(buckets, "LARGEST_REQUEST", 30_000)
    source, rng = Source.at(stored.url), random.Random(1)
    assert source.read(0, len(DATA)) == DATA
    assert len(s3.ranges) == 4
    s3.sent.clear()
    for start in [0, len(DATA) - 500, *rng.sample(range(len(DATA) - 500), 8)]:
        assert source.read(start, 500) == DATA[start : start + 500]
    assert [method for method, *_ in s3.sent] == ["GET"] * 10
    assert all(map(is_from_obstore, s3.ranges))


@pytest.mark.parametrize("key", ["a//b", "a#b", "a\tb"])
def test_a_key_that_obstore_refuses_is_read_all_the_same(s3, key):
    s3.fill(bucket := s3.url.split("/")[2], {key: DATA, "a/b": b"another"})
    assert Source.at(f"s3://{bucket}/{key}").read(5, 100) == DATA[5:105]


@pytest.mark.parametrize(
    ("new", "message"), [(DATA[::-1], "has changed"), (DATA[:9], "has 9 bytes"), (DATA * 2, "has 200,000 bytes")]
)
def test_an_open_file_never_mixes_two_versions(stored, new, message):
    with stored.open(block_size=10) as file:
        assert file.read(10) == DATA[:10]
        put(stored.url, new)
        with pytest.raises(DataError, match=message):
            file.read(10)


@pytest.mark.parametrize("answer", [("ExpiredToken", 400), ("AccessDenied", 403), ("SlowDown", 503), ("Odd", 418)])
def test_a_refusal_is_never_the_datas_fault(s3, stored, short_timeouts, answer):
    stored.read(0, 1)
    s3.fault = lambda request: s3_error(*answer)
    with pytest.raises(MachineError, match=f"(?s)Reading {s3.url}.*{answer[0]}"):
        stored.read(0, 1)


def test_a_profile_wins_over_the_environment_as_it_does_for_s3fs(s3, stored, configure, monkeypatch, tmp_path):
    (tmp_path / "config").write_text("[profile p]\naws_access_key_id=OWN\naws_secret_access_key=s\nregion=eu-west-3\n")
    endpoint = os.environ["AWS_ENDPOINT_URL"]
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SESSION_TOKEN", "of another key")
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:9")
    configure("s3", profile="p", endpoint_url=endpoint, requester_pays=True)
    assert stored.read(3, 4) == DATA[3:7]
    [request] = filter(is_from_obstore, s3.ranges)
    assert request.headers["Authorization"].split("/")[:3:2] == ["AWS4-HMAC-SHA256 Credential=OWN", "eu-west-3"]
    assert request.headers["x-amz-request-payer"] == "requester"
    assert "x-amz-security-token" not in request.headers


def test_anonymous_requests_are_not_signed(s3, stored, configure):
    fsspec.filesystem("s3").chmod(stored.url, "public-read")
    configure("s3", anon=True)
    assert stored.read(3, 4) == DATA[3:7]
    assert [("Authorization" in each.headers, is_from_obstore(each)) for each in s3.ranges] == [(False, True)]


def test_a_bucket_in_another_region_is_followed_there(s3, stored, configure):
    def answer(request):
        if "/ap-south-1/" not in request.headers["Authorization"]:
            return Response(status=301, headers={"x-amz-bucket-region": "ap-south-1"})
        return s3.ranges.append(request) if request.range else None

    s3.fault = answer
    configure("s3")
    assert stored.read(3, 4) == DATA[3:7]
    assert list(map(is_from_obstore, s3.ranges)) == [True]


def test_credentials_that_expire_are_renewed(s3, stored, configure, monkeypatch, tmp_path):
    def issue(key):
        soon = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=2)
        issued = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": "s", "SessionToken": f"for {key}"}
        (tmp_path / "issued").write_text(json.dumps(issued | {"Expiration": soon.isoformat()}))

    (tmp_path / "config").write_text(f"[profile p]\ncredential_process=cat {tmp_path}/issued\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setattr(buckets, "_RENEWED_AFTER", 0)
    configure("s3", profile="p")
    issue("FIRST")
    with stored.open(block_size=1) as file:
        file.read(1)
        issue("SECOND")
        file.read(1)
    assert [request.headers["x-amz-security-token"] for request in s3.ranges] == ["for FIRST", "for SECOND"]


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return make_ssl_devcert(str(tmp_path_factory.mktemp("tls") / "server"), "localhost")


def test_a_private_certificate_is_trusted_only_where_s3fs_trusts_it(s3, stored, configure, certificate, short_timeouts):
    with serving(s3, certificate) as endpoint:
        for verify in (certificate[0], False):
            configure("s3", endpoint_url=endpoint, client_kwargs={"verify": verify})
            assert stored.read(3, 4) == DATA[3:7]
        configure("s3", endpoint_url=endpoint, config_kwargs={"retries": {"total_max_attempts": 1}})
        with pytest.raises(MachineError):
            stored.read(3, 4)
    assert list(map(is_from_obstore, s3.ranges)) == [True, True]


def test_a_store_that_obstore_cannot_use_is_read_through_fsspec(s3, stored, configure, capsys):
    s3.fault = lambda request: None if request.headers.get("Authorization", "")[:4] == "AWS " else s3_error("Old", 400)
    configure("s3", config_kwargs={"signature_version": "s3"})
    for source in (stored, Source.at(stored.url), CachedSource.of(stored, Opening())):
        assert source.read(3, 4) == DATA[3:7]
    assert capsys.readouterr().err.count("read through fsspec") == 1


FORKING = """
import os, sys, obstore
from shardmill.storage.files import Source
source = Source.at(sys.argv[1])
def by_the_user():
    options = {"access_key_id": "a", "secret_access_key": "b", "client_options": {"allow_http": True}}
    store = obstore.store.S3Store("bucket", endpoint=os.environ["AWS_ENDPOINT_URL"], **options)
    assert store.list_with_delimiter("nothing")["objects"] == []
def in_a_child(*calls):
    if not (child := os.fork()):
        sys.exit(not [call() for call in calls])
    assert os.waitpid(child, 0)[1] == 0
def by_us():
    print(source.read(3, 4).hex(), flush=True)
by_us()
in_a_child(by_the_user, by_us)
by_the_user()
in_a_child(by_us, lambda: in_a_child(by_us))
by_us()
"""


def test_forked_children_can_read_and_so_can_their_own_obstore(s3, stored):
    done = subprocess.run([sys.executable, "-c", FORKING, stored.url], capture_output=True, text=True, timeout=60)
    assert (done.stdout.split(), done.returncode) == ([DATA[3:7].hex()] * 5, 0), done.stderr
    assert list(map(is_from_obstore, s3.ranges)) == [True] * 5


def test_ctrl_c_ends_a_wait_for_a_silent_store(s3, stored):
    asked, released = threading.Event(), threading.Event()
    s3.fault = lambda request: request.range and (asked.set() or released.wait())
    script = "import sys; from shardmill.storage.files import Source; Source.at(sys.argv[1]).read(0, 1)"
    with subprocess.Popen([sys.executable, "-c", script, stored.url], stderr=subprocess.PIPE, text=True) as reader:
        try:
            assert asked.wait(60)
            reader.send_signal(signal.SIGINT)
            assert reader.communicate(timeout=20)[1].endswith("KeyboardInterrupt\n")
        finally:
            released.set()


class Blob:
    """One object, as GCS and Azure describe and serve it."""

    def __init__(self):
        self.version, self.ranges, self.status = 1, [], None

    def __call__(self, environ, start_response):
        request, modified = Request(environ), datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC)
        self.ranges += [request] * bool(request.range)
        if self.status or not request.path.endswith(f"/{KEY}"):
            response = Response(status=self.status or 404)
        elif request.path.startswith("/storage/v1/"):
            described = {"name": KEY, "size": len(DATA), "etag": "CAE=", "generation": str(self.version)}
            response = Response(json.dumps(described), mimetype="application/json")
        else:
            headers = {"ETag": f'"0x{self.version}"', "x-goog-generation": self.version, "x-ms-blob-type": "BlockBlob"}
            response = Response(DATA, headers=headers)
            response.last_modified = modified
            response.make_conditional(request, True, len(DATA))
        return response(environ, start_response)


def read_until_it_changes(blob, url):
    """Gives the first request for a range."""
    source = Source.at(url)
    assert source.read(3, 4) == CachedSource.of(source, Opening()).read(3, 4) == DATA[3:7]
    blob.version += 1
    with pytest.raises(DataError, match="has changed"):
        source.read(3, 4)
    assert list(map(is_from_obstore, blob.ranges)) == [True] * 3
    return blob.ranges[0]


@pytest.mark.parametrize("is_anonymous", [False, True])
def test_gcs(configure, is_anonymous):
    from gcsfs import GCSFileSystem
    from google.oauth2.credentials import Credentials

    fsspec.register_implementation("gs", GCSFileSystem, clobber=True)
    with serving(blob := Blob()) as endpoint:
        token = Credentials("ya29", expiry=datetime.datetime.max)  # gcsfs 2025.3 renews one that has no expiry
        options = {"token": "anon"} if is_anonymous else {"token": token, "requester_pays": "payer"}
        configure("gs", endpoint_url=endpoint, project="mill", **options)
        request = read_until_it_changes(blob, f"gs://bucket/{KEY}")
    sent = request.headers.get("Authorization"), request.headers.get("x-goog-user-project")
    assert sent == ((None, None) if is_anonymous else ("Bearer ya29", "payer"))


class AzureLogin:
    async def get_token(self, scope, **_):
        return types.SimpleNamespace(token=f"for {scope}", expires_on=2**33)


@pytest.mark.parametrize("kind", ["key", "signature", "login"])
def test_azure(configure, certificate, monkeypatch, short_timeouts, kind):
    with serving(blob := Blob(), certificate if kind == "login" else None) as endpoint:
        key = f"AccountName=mill;AccountKey={base64.b64encode(b'key').decode()}"
        proof = key if kind == "key" else "SharedAccessSignature=sv=1&sig=top%2Bsecret"
        configure("az", connection_string=f"BlobEndpoint={endpoint}/mill;{proof}")
        if kind == "login":
            monkeypatch.setenv("SSL_CERT_FILE", certificate[0])
            host = f"{endpoint.removeprefix('https://')}/mill"
            configure("az", account_name="mill", account_host=host, credential=AzureLogin())
            assert Source(f"az://box/{KEY}", len(DATA)).read(3, 4) == DATA[3:7]
            assert blob.ranges[0].headers["Authorization"] == "Bearer for https://storage.azure.com/.default"
            return
        request = read_until_it_changes(blob, f"az://box/{KEY}")
        blob.status = 403
        with pytest.raises(MachineError, match="(?s)403.*Check the credentials") as refusal:
            Source(f"az://box/{KEY}", len(DATA)).read(3, 4)
    assert "secret" not in str(refusal.value)
    assert request.path == f"/mill/box/{KEY}"
    assert request.args.get("sig") == ("top+secret" if kind == "signature" else None)
    assert request.headers.get("Authorization", "").startswith("SharedKey mill:") == (kind == "key")
