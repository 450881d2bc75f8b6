"""huggingface_hub's real client, against a server of our own that stands in for the Hub."""

import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants

from tokenloom.core.errors import ModelError
from tokenloom.loading import hub

NAME, COMMIT = "someone/model", "a" * 40
FILES = {
    "config.json": b"{}",
    "trainer_state.json": b"{ }",
    "model.safetensors": b"weights" * 100,
    "original/params.json": b"{  }",
    "original/tokenizer.model": b"pieces",
    "additional_chat_templates/tool_use.jinja": b"{{ tools }}",
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files, fault = self.path.partition("?")[0], self.server.files, self.server.fault
        if fault == "login page":
            return self.answer(b"<html>Sign in to the guest network</html>")
        if "/tree/" in path:
            listing = [{"type": "file", "path": name, "size": len(x), "oid": digest(x)} for name, x in files.items()]
            return self.answer(json.dumps(listing).encode())
        if path.startswith("/api/"):
            return self.answer(
                json.dumps({"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}).encode()
            )
        name = path.partition(f"/resolve/{COMMIT}/")[2]
        self.answer(files[name], drops=fault == "drops" and name.endswith("safetensors"))

    do_HEAD = do_GET

    def answer(self, body, drops=False):
        self.send_response(200)
        for name, value in {"Content-Length": len(body), "ETag": digest(body), "X-Repo-Commit": COMMIT}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET" and not drops:
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def digest(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def server(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.fault = dict(FILES), None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between the client's retries
        yield server
        server.shutdown()


def test_of_subfolders_only_chat_templates_are_downloaded(server):
    folder = hub.locate(NAME)
    found = {str(path.relative_to(folder)) for path in folder.rglob("*.*")}
    assert found == {"config.json", "trainer_state.json", "additional_chat_templates/tool_use.jinja"}


def test_offline_a_cache_that_another_tool_filled_in_part_serves(server, monkeypatch):
    huggingface_hub.snapshot_download(NAME, allow_patterns=["config.json", "model.safetensors"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    [path] = hub.weight_files(NAME).paths
    assert path.read_bytes() == FILES["model.safetensors"]


def test_offline_missing_weights_are_named_with_the_cause(server, monkeypatch):
    hub.locate(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match=r"weight file of someone/model is not cached.*offline"):
        hub.weight_files(NAME)


def test_a_download_that_keeps_breaking_is_one_error_and_can_be_taken_up_again(server):
    server.fault = "drops"
    with pytest.raises(ModelError, match="weight file of someone/model is not cached"):
        hub.weight_files(NAME)
    server.fault = None
    assert hub.weight_files(NAME).paths[0].read_bytes() == FILES["model.safetensors"]


def test_a_login_page_is_an_error_only_without_a_cache(server):
    server.fault = "login page"
    with pytest.raises(ModelError, match="the answer was not the Hub's"):
        hub.weight_files(NAME)
    server.fault = None
    cached = hub.weight_files(NAME)
    server.fault = "login page"
    assert hub.weight_files(NAME) == cached


def test_an_index_whose_shards_are_gone_gives_way_to_the_single_file(server):
    server.files["model.safetensors.index.json"] = json.dumps({"weight_map": {"a": "gone.safetensors"}}).encode()
    assert [path.name for path in hub.weight_files(NAME).paths] == ["model.safetensors"]


def test_gguf_is_refused_with_what_to_take_instead(tmp_path):
    (tmp_path / "model-Q4_K_M.gguf").touch()
    for name in (str(tmp_path), str(tmp_path / "model-Q4_K_M.gguf"), "someone/model-GGUF:Q4_K_M"):
        with pytest.raises(ModelError, match=r"GGUF is not supported.*AWQ"):
            hub.read_config(name, hub.locate(name))
