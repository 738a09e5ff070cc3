"""Reading ranges of a file on the Hub, within its rate limits.

The Hub answers a request for a large file with a redirect to a signed address on its content network. It allows a few
thousand such requests in five minutes, for all the workers of a cluster together. So a process asks once for each file,
and uses that address until it expires.
"""

import functools
import re
from typing import Any

from shardmill.base.faults import TOO_MANY_REQUESTS
from shardmill.storage.remote import Fetch, not_logged_in

_PINNED_FILE = re.compile(r"hf://(?:(dataset|space)s/)?([^@]+)@([0-9a-f]{40})/(.+)")
_MOST_REDIRECTS = 5


def pinned_address(url: str) -> str | None:
    """The web address of a Hub file that is pinned to a commit, without a call to the Hub. None for any other URL."""
    if not (parts := _PINNED_FILE.fullmatch(url)):
        return None
    from huggingface_hub import hf_hub_url

    kind, repository, commit, path = parts.groups()
    return str(hf_hub_url(repository, path, repo_type=kind, revision=commit))


def hub_fetch(url: str, address: str, version: str) -> Fetch:
    """A function that fetches ranges of the file at a web address. `version` tells its content from an earlier one."""

    def fetch(start: int, stop: int) -> bytes:
        wanted, known = {"Range": f"bytes={start}-{stop - 1}"}, _redirect_of(address, version)
        if not known:
            known.append(_followed(url, address))
        response = _send("GET", target := known[0], wanted)
        if target != address and response.is_client_error and response.status_code != TOO_MANY_REQUESTS:
            known[:] = [_followed(url, address)]  # it has expired
            response = _send("GET", known[0], wanted)
        _raise_for_status(url, response)
        return bytes(response.content if response.status_code == 206 else response.content[start:stop])

    return fetch


@functools.lru_cache(4096)
def _redirect_of(address: str, version: str) -> list[str]:
    """The place for the address that a file is served from. It is empty until that is known."""
    return []


def _followed(url: str, address: str) -> str:
    """Where the Hub redirects to. The question names no range, so that the answer holds for any."""
    for _ in range(_MOST_REDIRECTS):
        response = _send("HEAD", address, {})
        if not response.next_request:
            _raise_for_status(url, response)
            break
        address = str(response.next_request.url)
        if not _has_the_hubs_host(address):
            break
    return address


def _has_the_hubs_host(address: str) -> bool:
    from huggingface_hub import constants

    return address.startswith(f"{constants.ENDPOINT}/")


def _send(method: str, address: str, headers: dict[str, str]) -> Any:
    """The user's token goes to the Hub alone."""
    from huggingface_hub import constants, get_session
    from huggingface_hub.utils import build_hf_headers

    usual = build_hf_headers(token=None if _has_the_hubs_host(address) else False) | {"Accept-Encoding": "identity"}
    options = {"timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT, "follow_redirects": method == "GET"}
    return get_session().request(method, address, headers=usual | headers, **options)


def _raise_for_status(url: str, response: Any) -> None:
    if response.status_code == 404 and response.headers.get("X-Error-Code") == "RepoNotFound":
        raise not_logged_in(url)
    if response.status_code == 404:
        raise FileNotFoundError(url)
    response.raise_for_status()
