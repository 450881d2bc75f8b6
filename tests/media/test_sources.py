"""Where pictures may come from. Every server and folder here is the test's own."""

import asyncio
import base64
import contextlib
import gzip
import os
import threading
import time
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.media.samples import SMALL, WIDE, data_url
from tokenloom.core.errors import ConfigError, InvalidRequestError
from tokenloom.core.options import engine_options
from tokenloom.media import files, web
from tokenloom.media.limits import max_pictures
from tokenloom.media.sources import PictureSources
from tokenloom.session.session import check_options


def read(*urls, **options):
    return [file.data for file in PictureSources(engine_options("model", **options)).load(urls)]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        route, _, query = self.path.partition("?")
        with contextlib.suppress(OSError):  # the client has hung up
            self.wfile.write(b"HTTP/1.0 ")
            for piece in self.pieces(route, query):
                self.wfile.write(piece)

    def pieces(self, route, query):
        if route in ("/small", "/wide"):
            yield b"200 OK\r\n\r\n" + (SMALL if route == "/small" else WIDE)
        elif route in ("/redirect", "/loop"):
            yield f"302 Found\r\nLocation: {query or '/loop'}\r\n\r\n".encode()
        elif route == "/announced":
            yield f"200 OK\r\nContent-Length: {query}\r\n\r\n".encode() + SMALL
        elif route == "/packed":
            yield b"200 OK\r\nContent-Encoding: gzip\r\n\r\n" + gzip.compress(SMALL)
        elif route == "/endless":
            yield b"200 OK\r\n\r\n"
            while True:
                yield bytes(2**16)
        elif route in ("/slow-body", "/slow-headers"):
            yield b"200 OK\r\n\r\n" if route == "/slow-body" else b"200 OK\r\nX: "
            while True:
                time.sleep(0.02)
                yield b"a"
        else:
            yield b"404 Not Found\r\n\r\n"


@contextlib.contextmanager
def web_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.host = [], f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.host}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def site():
    with web_server() as server:
        yield server


def test_data_urls_as_clients_write_them():
    data = WIDE + b"\0" * ((1 - len(WIDE)) % 3)  # so that it is padded
    text = base64.b64encode(data).decode()
    urls = [
        f"data:image/jpeg;base64,{text}",
        f" DATA:image/png;charset=utf-8;BASE64, {text}\n",
        f"data:;base64,{text.rstrip('=')}",
        f"data:image/png;base64,{base64.urlsafe_b64encode(data).decode()}",
        f"data:image/png;base64,{base64.encodebytes(data).decode()}".replace("\n", "\r\n"),
        f"data:image/png;base64,{urllib.parse.quote(text, safe='')}",
        f"data:image/png,{urllib.parse.quote(data)}",
    ]
    assert read(*urls) == [data] * len(urls)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("data:image/png;base64", "comma"),
        ("data:image/png;base64,b'iVBOR'", "not valid base64"),
        ("data:image/png;base64,é\ud800", "not valid base64"),
        ("data:image/png;base64,", "empty"),
        ("data:video/mp4;base64,AAAA", "video/mp4"),
        ("data:audio/wav;base64,AAAA", "audio/wav"),
        (data_url(SMALL).partition(",")[2], "needs a URL"),
        ("", "needs a URL"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_a_bad_url_is_refused(url, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        read(url)


def test_by_default_no_host_is_asked_and_no_file_read(site, tmp_path):
    (path := tmp_path / "small.png").write_bytes(SMALL)
    for url, cause in [
        (f"{site.url}/small", "--allowed-media-domains"),
        (path.as_uri(), "--allowed-local-media-path"),
        (str(path), "needs a URL"),
    ]:
        with pytest.raises(InvalidRequestError, match=cause):
            read(url)
    assert not site.asked


def test_an_allowed_host_is_asked_once_for_each_address(site):
    urls = [f"{site.url}/small", f"{site.url}/redirect?/wide", f"{site.url}/small"]
    assert read(*urls, data_url(WIDE), allowed_media_domains=["127.0.0.1"]) == [SMALL, WIDE, SMALL, WIDE]
    assert sorted(site.asked) == ["/redirect?/wide", "/small", "/wide"]

    async def in_a_notebook():
        return read(f"http://localhost:{site.server_port}/small", allowed_media_domains=["LocalHost"])

    assert asyncio.run(in_a_notebook()) == [SMALL]


def test_another_host_is_never_asked(site, tmp_path):
    (path := tmp_path / "small.png").write_bytes(SMALL)
    with web_server() as other:
        for url in [
            f"{other.url}/small",
            f"http://localhost:{site.server_port}/small",
            f"http://{site.host}@{other.host}/small",
            f"http://{other.host}#@{site.host}/small",
            f"{site.url}/redirect?{other.url}/small",
            f"{site.url}/redirect?//{other.host}/small",
            f"{site.url}/redirect?/redirect?{other.url}/small",
            f"{site.url}/redirect?{path.as_uri()}",
        ]:
            with pytest.raises(InvalidRequestError, match="--allowed-media-domains does not allow"):
                read(url, allowed_media_domains=[site.host], allowed_local_media_path=tmp_path)
        assert not other.asked and "/small" not in site.asked
        assert read(f"{site.url}/redirect?{other.url}/small", allowed_media_domains=[site.host, other.host]) == [SMALL]


@pytest.mark.parametrize(
    ("route", "cause"),
    [
        ("/missing", "status 404"),
        ("/loop", "5 redirects"),
        (f"/announced?{2**40}", "larger than the limit"),
        ("/announced?100000", "cannot be fetched"),
        ("/endless", "larger than the limit"),
        ("/packed", "not a PNG"),
        ("/\0", "not valid"),
    ],
)
def test_a_bad_answer_is_refused(site, monkeypatch, route, cause):
    monkeypatch.setattr(files, "MAX_BYTES", 2**20)
    with pytest.raises(InvalidRequestError, match=cause):
        read(site.url + route, allowed_media_domains=[site.host])


@pytest.mark.parametrize("route", ["/slow-body", "/slow-headers"])
def test_a_host_that_trickles_meets_the_deadline(site, monkeypatch, route):
    monkeypatch.setattr(web, "MAX_SECONDS", 0.3)
    with pytest.raises(InvalidRequestError, match="longer than"):
        read(site.url + route, allowed_media_domains=[site.host])


def test_files_are_read_only_within_the_allowed_folder(tmp_path):
    allowed, beside = tmp_path / "pictures", tmp_path / "pictures-private"
    for folder in (allowed, beside):
        folder.mkdir()
        (folder / "a é#.png").write_bytes(SMALL)
    (beside / "b.png").write_bytes(SMALL)
    for name, target in [("in", allowed / "a é#.png"), ("out", beside / "b.png"), ("folder", beside), ("loop", "loop")]:
        (allowed / name).symlink_to(target)
    (link := tmp_path / "link").symlink_to(allowed)
    os.mkfifo(allowed / "pipe")
    inside = [(allowed / "a é#.png").as_uri(), f"file://localhost{link}/in", f"file://{beside}/../pictures/in"]
    assert read(*inside, allowed_local_media_path=link) == [SMALL] * 3
    outside = ["../pictures-private/b.png", "%2e%2e/pictures-private/b.png", "../missing", "out", "folder/b.png"]
    for name, cause in [
        *[(name, "does not lie in the folder") for name in [*outside, "loop/../out", "%00"]],
        ("missing.png", "No such file"),
        ("pipe", "not a file"),
        ("", "not a file"),
    ]:
        with pytest.raises(InvalidRequestError, match=cause):
            read(f"file://{allowed}/{name}", allowed_local_media_path=allowed)


@pytest.mark.parametrize(
    ("limit", "count"),
    [
        (None, 999),
        ({"image": 0}, 0),
        ({"image": 3, "video": 0, "audio": 1}, 3),
        ({"image": {"count": 5, "width": 512, "height": 512}, "video": {"count": 1, "num_frames": 32}}, 5),
        ({"image": {"width": 512}}, 999),
    ],
)
def test_the_limit_on_a_prompts_pictures_is_read_as_in_vllm(limit, count):
    assert max_pictures(engine_options("model", limit_mm_per_prompt=limit)) == count


@pytest.mark.parametrize(
    "options",
    [
        *[{"limit_mm_per_prompt": limit} for limit in ({"images": 1}, {"image": -1}, {"image": {"cuont": 1}})],
        *[{"allowed_media_domains": [domain]} for domain in ("https://a.test", "*.a.test", "a.test,b.test", "")],
        {"allowed_local_media_path": __file__},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(ConfigError, match=next(iter(options)).replace("_", "-")):
        check_options(engine_options("model", **options))
