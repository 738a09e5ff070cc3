"""Where a bucket is and who may read it, as its fsspec client knows, in the terms of obstore.

Profiles, single sign-on, roles, endpoints and fsspec's own configuration are each understood by s3fs, gcsfs or adlfs,
and only in part by obstore. So obstore never looks for credentials. It is handed those that the fsspec client uses.
"""

import asyncio
import inspect
import re
import ssl
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

_AZURE_SCOPE = "https://storage.azure.com/.default"


@dataclass(frozen=True)
class Access:
    """The arguments of one of obstore's stores."""

    store_class: str
    config: dict[str, Any]
    credentials: dict[str, Any] | None = field(repr=False)  # None for anonymous requests
    ca_bundle: str | None = None  # a file of certificates to trust besides the system's
    client_options: dict[str, Any] = field(default_factory=dict, repr=False)


async def _of_s3fs(fs: Any, bucket: str, key: str) -> Access:
    """Look an object up, and copy the request as it was sent last: after any redirect to the bucket's own region."""
    from botocore.httpsession import get_cert_path

    await fs.set_session()
    client, task, sent = await fs.get_s3(bucket), asyncio.current_task(), []

    def note(request: Any, **_: object) -> None:
        if asyncio.current_task() is task:  # other threads use this client too
            sent.append(request)

    client.meta.events.register("before-send.s3.HeadObject", note)
    try:
        await fs._call_s3("head_object", Bucket=bucket, Key=key, **fs.req_kw)
    finally:
        client.meta.events.unregister("before-send.s3.HeadObject", note)
    endpoint, headers = sent[-1].url.removesuffix(f"/{quote(key)}"), sent[-1].headers
    signed_for = re.search(rb"Credential=.+?/\d{8}/([^/]*)/", headers.get("Authorization", b""))
    config = {
        "bucket": bucket,
        "endpoint": endpoint,
        "aws_endpoint_url_s3": endpoint,  # or the variable of that name would win
        "virtual_hosted_style_request": True,  # in either style, the endpoint names the bucket already
        "region": signed_for[1].decode() if signed_for else "us-east-1",
        "request_payer": "x-amz-request-payer" in headers,
    }
    credentials = None
    if signed_for:
        now = await client._get_credentials().get_frozen_credentials()
        credentials = {"access_key_id": now.access_key, "secret_access_key": now.secret_key, "token": now.token}
    verify = client._endpoint.http_session._verify
    options: dict[str, Any] = {"allow_invalid_certificates": not verify}
    if proxy := (client.meta.config.proxies or {}).get(endpoint.partition(":")[0]):
        options["proxy_url"] = proxy
    return Access("S3Store", config, credentials, get_cert_path(verify or True), options)


async def _of_gcsfs(fs: Any, bucket: str, key: str) -> Access:
    headers: dict[str, str] = {}
    fs.credentials.apply(headers)  # this renews a token that is about to expire
    token = headers.pop("authorization", "").removeprefix("Bearer ")
    if payer := fs._get_params({}).get("userProject"):
        headers["x-goog-user-project"] = payer
    config, credentials = {"bucket": bucket, "base_url": fs._location}, {"token": token} if token else None
    return Access("GCSStore", config, credentials, ssl.get_default_verify_paths().cafile, {"default_headers": headers})


async def _of_adlfs(fs: Any, container: str, key: str) -> Access:
    client, credentials = fs.service_client, None
    endpoint, _, signature = client.url.partition("?")
    if signature := getattr(client.credential, "signature", signature):
        credentials = {"sas_token": signature}
    elif hasattr(client.credential, "account_key"):
        credentials = {"access_key": client.credential.account_key}
    elif client.credential:
        token = client.credential.get_token(_AZURE_SCOPE)
        credentials = {"token": (await token if inspect.isawaitable(token) else token).token}
    config = {"container_name": container, "account_name": client.account_name, "endpoint": endpoint.rstrip("/")}
    return Access("AzureStore", config, credentials, ssl.get_default_verify_paths().cafile)


# By the package of an fsspec file system. Each takes that file system, a bucket, and the key of an object in it.
ACCESS_OF: dict[str, Callable[[Any, str, str], Awaitable[Access]]] = {
    "s3fs": _of_s3fs,
    "gcsfs": _of_gcsfs,
    "adlfs": _of_adlfs,
}
