"""Fetches pictures from the hosts that --allowed-media-domains names."""

import asyncio
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor

import httpx2

from tokenloom import __version__
from tokenloom.core.errors import ConfigError, InvalidRequestError, one_line
from tokenloom.media.files import check_bytes, check_prompt_bytes

MAX_SECONDS = 15.0  # for all of a prompt's pictures
MAX_REDIRECTS = 5

_CONNECTIONS = 8
_DEFAULT_PORTS = {"http": 80, "https": 443}
_HEADERS = {"Accept": "image/*", "Accept-Encoding": "identity", "User-Agent": f"tokenloom/{__version__}"}


class Fetcher:
    """Asks only the allowed hosts, also after a redirect. An entry with a port allows that port alone."""

    def __init__(self, domains: Iterable[str]) -> None:
        self._allowed = set(map(_host_and_port, domains))

    def fetch(self, urls: Collection[str]) -> dict[str, bytes]:
        """Each URL's file. They come side by side, and the first failure ends all."""
        checked = {url: self._checked(url) for url in urls}
        with ThreadPoolExecutor(1) as thread:  # the caller's own thread may already run a loop, as in a notebook
            return thread.submit(asyncio.run, self._fetch_all(checked)).result()

    def _checked(self, address: str | httpx2.URL) -> httpx2.URL:
        """The client's own parser reads the address, so the host that is checked is the one that is asked."""
        try:
            url = httpx2.URL(address)
        except (httpx2.InvalidURL, ValueError) as error:
            raise InvalidRequestError(f"A picture's web address is not valid: {one_line(error):.200}") from None
        host, port = url.raw_host, url.port or _DEFAULT_PORTS.get(url.scheme)
        if url.scheme not in _DEFAULT_PORTS or not self._allowed & {(host, None), (host, port)}:
            raise InvalidRequestError(
                f"A picture lies at {url.scheme:.20}://{url.netloc.decode():.200}, which --allowed-media-domains does "
                "not allow. Send it as a data: URL."
            )
        return url

    async def _fetch_all(self, urls: dict[str, httpx2.URL]) -> dict[str, bytes]:
        sizes: dict[httpx2.URL, int] = {}
        limits = httpx2.Limits(max_connections=_CONNECTIONS)
        try:
            async with (
                asyncio.timeout(MAX_SECONDS),
                httpx2.AsyncClient(headers=_HEADERS, limits=limits, timeout=None) as client,
                asyncio.TaskGroup() as group,
            ):
                tasks = {name: group.create_task(self._fetch(client, url, sizes)) for name, url in urls.items()}
        except TimeoutError:
            raise InvalidRequestError(f"Fetching the pictures took longer than {MAX_SECONDS:g} seconds.") from None
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return {name: task.result() for name, task in tasks.items()}

    async def _fetch(self, client: httpx2.AsyncClient, first: httpx2.URL, sizes: dict[httpx2.URL, int]) -> bytes:
        """`sizes` counts the bytes that have come for each of the prompt's pictures."""
        url = first
        try:
            for _ in range(MAX_REDIRECTS + 1):
                async with client.stream("GET", url) as response:
                    if response.next_request is not None:
                        url = self._checked(response.next_request.url)
                        continue
                    if response.status_code != 200:
                        raise InvalidRequestError(f"Its server answered with status {response.status_code}.")
                    check_bytes(int(response.headers.get("content-length", 0)))
                    data = bytearray()
                    async for chunk in response.aiter_raw():  # never unpacked, so the limit holds
                        data += chunk
                        sizes[first] = len(data)
                        check_bytes(len(data))
                        check_prompt_bytes(sum(sizes.values()))
                    return bytes(data)
            raise InvalidRequestError(f"It has more than {MAX_REDIRECTS} redirects.")
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, OverflowError) as error:
            reason = one_line(error) or type(error).__name__
            raise InvalidRequestError(f"The picture at {first!s:.200} cannot be fetched: {reason}") from None


def _host_and_port(domain: str) -> tuple[bytes, int | None]:
    try:
        url = httpx2.URL(f"//[{domain}]" if domain.count(":") > 1 and "[" not in domain else f"//{domain}")
    except httpx2.InvalidURL:
        url = httpx2.URL()
    if not url.host or set(domain) & set("/@*, ?#"):
        raise ConfigError(f"--allowed-media-domains takes hosts, such as example.com or localhost:8080, not {domain}.")
    return url.raw_host, url.port
