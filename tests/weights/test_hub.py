"""Loading by name, from a mock of the hub on loopback."""

import builtins
import hashlib
import io
import json
import os
import socket
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import huggingface_hub.constants
import huggingface_hub.file_download
import huggingface_hub.hf_api
import pytest
import torch
from safetensors.torch import save

from minibert import BertForSequenceClassification, BertModel, BertTokenizer, Classifier, Embedder
from tests.support.helpers import TOY, assert_close, generate_reviews

OLD_COMMIT = "a" * 40
NEW_COMMIT = "b" * 40
SHA256_COMMIT = "c" * 64
ADAPTER_COMMIT = "d" * 40
NESTED_COMMIT = "e" * 40
MODEL_FILES = {name: (TOY / name).read_bytes() for name in ("config.json", "model.safetensors", "vocab.txt")}
MODEL_FILES["tokenizer_config.json"] = b'{"do_lower_case": false}'


def create_modules_files(encoder_path):
    modules = [
        {"type": "sentence_transformers.models.Transformer", "path": encoder_path},
        {"type": "sentence_transformers.models.Pooling", "path": "pool"},
    ]
    return {"modules.json": json.dumps(modules).encode(), "pool/config.json": b'{"pooling_mode_cls_token": true}'}


FILES = MODEL_FILES | create_modules_files("") | {"README.md": b"model card"}
ADAPTER_SETTINGS = {
    "peft_type": "LORA",
    "r": 1,
    "lora_alpha": 3,
    "base_model_name_or_path": "org/toy",
    "revision": NEW_COMMIT,
}
ADAPTER_TENSORS = {"pooler.dense.lora_A.weight": torch.ones(1, 32), "pooler.dense.lora_B.weight": torch.ones(32, 1)}
COMMITS = {
    OLD_COMMIT: FILES,
    NEW_COMMIT: FILES | {"tokenizer_config.json": b'{"do_lower_case": true}'},
    SHA256_COMMIT: FILES,
    ADAPTER_COMMIT: {
        "adapter_config.json": json.dumps(ADAPTER_SETTINGS).encode(),
        "adapter_model.safetensors": save(ADAPTER_TENSORS),
    },
    NESTED_COMMIT: {f"encoder/{name}": body for name, body in MODEL_FILES.items()} | create_modules_files("encoder"),
}
requires_cached_listing = pytest.mark.skipif(
    not hasattr(huggingface_hub, "get_cached_repo_tree"), reason="this huggingface_hub does not cache file lists"
)


class MockHubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        parts = self.path.partition("?")[0].split("/")
        hub.requests.append(self.path)
        hub.tokens.add(self.headers.get("Authorization"))
        if hub.next_statuses:
            return self.send_reply(hub.next_statuses.pop(0), b"{}", {})
        fault = next((fault for part, fault in hub.faults.items() if part in self.path), None)
        if fault == "timeout":
            return hub.closing.wait(30)
        if isinstance(fault, tuple):
            return self.send_reply(fault[0], b"{}", {"X-Error-Code": fault[1]})
        is_api = parts[1] == "api"
        revision = (parts[6:] or ["main"])[0] if is_api else parts[4]
        commit = hub.branches.get(revision, revision)
        if commit not in COMMITS:
            return self.send_reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        files = COMMITS[commit]
        if is_api and parts[5:6] == ["tree"]:
            entries = [{"type": "file", "path": name, "size": len(files[name]), "oid": "0" * 40} for name in files]
            return self.send_reply(200, json.dumps(entries).encode(), {})
        if is_api:
            siblings = [{"rfilename": name} for name in files]
            return self.send_reply(200, json.dumps({"id": "org/toy", "sha": commit, "siblings": siblings}).encode(), {})
        body = files.get("/".join(parts[5:]))
        if body is None:
            return self.send_reply(
                404, b"{}", {} if hub.is_mirror else {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
            )
        if self.command == "GET":
            hub.branches |= hub.next_branches
        self.send_reply(
            200, body, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}, fault == "truncated"
        )

    do_HEAD = do_GET

    def send_reply(self, status, body, headers, is_truncated=False):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: 0 if is_truncated else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def blocked_addresses(monkeypatch):
    """Intercept each name lookup and connection, and fail the test if one was not for loopback."""
    addresses = []
    original_getaddrinfo = socket.getaddrinfo
    original_connect = socket.socket.connect

    def check_host(host):
        if host != "127.0.0.1":
            addresses.append(host)
            raise OSError(f"the test tried to reach {host}")

    def getaddrinfo(host, *arguments, **options):
        check_host(host)
        return original_getaddrinfo(host, *arguments, **options)

    def connect(self, address):
        check_host(address[0])
        return original_connect(self, address)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(socket.socket, "connect", connect)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:  # a proxy may be on loopback
        monkeypatch.delenv(name)
    monkeypatch.setenv("NO_PROXY", "*")
    yield addresses
    assert addresses == []


@pytest.fixture
def hub(tmp_path, monkeypatch, blocked_addresses):
    server = ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler)
    server.requests = []
    server.tokens = set()
    server.faults = {}
    server.next_statuses = []
    server.is_mirror = False  # whose 404 has no error code
    server.closing = threading.Event()
    server.branches = {"main": OLD_COMMIT, "v2": NEW_COMMIT}
    server.next_branches = {}
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    constants = huggingface_hub.constants
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(huggingface_hub.file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)  # which makes a request of its own
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)  # not the environment's
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", constants.DEFAULT_DOWNLOAD_TIMEOUT)
    monkeypatch.setattr(time, "sleep", lambda _: None)  # between the library's own retries
    yield server
    server.closing.set()
    server.shutdown()
    server.server_close()


def assert_matches_old_commit(embedder):
    assert_close(embedder.embed("a cat"), Embedder.load(TOY, "cpu").embed("a cat", "cls"))
    assert not embedder.tokenizer.do_lower_case


def test_guard_intercepts_other_hosts(blocked_addresses):
    with pytest.raises(OSError, match="tried to reach"):
        socket.getaddrinfo("hub.invalid", 443)
    assert blocked_addresses.pop() == "hub.invalid"


def test_all_files_come_from_one_commit(hub):
    hub.next_branches = {"main": NEW_COMMIT}
    assert_matches_old_commit(Embedder.load("org/toy", "cpu"))
    assert not any(NEW_COMMIT in path for path in hub.requests)
    assert Embedder.load("org/toy").tokenizer.do_lower_case


@pytest.mark.parametrize("is_mirror", [False, pytest.param(True, marks=requires_cached_listing)])
def test_cached_model_needs_one_request_online_and_none_offline(hub, is_mirror):
    hub.is_mirror = is_mirror
    Embedder.load("org/toy")
    hub.requests.clear()
    assert_matches_old_commit(Embedder.load("org/toy", "cpu"))
    assert_matches_old_commit(Embedder.load("org/toy", "cpu", local_files_only=True))
    assert len(hub.requests) == 1


def test_only_huggingface_hub_writes_to_its_cache(hub, tmp_path, monkeypatch):
    writers = set()
    original_open = io.open

    def record_writer(file, mode="r", *arguments, **options):
        if str(tmp_path) in str(file) and set(mode) & set("wax+"):
            frame = sys._getframe(1)
            while not frame.f_globals["__name__"].startswith(("minibert", "huggingface_hub")):
                frame = frame.f_back
            writers.add(frame.f_globals["__name__"].partition(".")[0])
        return original_open(file, mode, *arguments, **options)

    monkeypatch.setattr(io, "open", record_writer)
    monkeypatch.setattr(builtins, "open", record_writer)
    Embedder.load("org/toy")
    assert writers == {"huggingface_hub"}


def test_offline_load_uses_commit_of_last_online_load(hub):
    Embedder.load("org/toy")
    huggingface_hub.hf_hub_download("org/toy", "README.md")
    hub.branches["main"] = NEW_COMMIT
    Embedder.load("org/toy")
    assert Embedder.load("org/toy", local_files_only=True).tokenizer.do_lower_case
    hub.faults = {"/": (503, "")}
    assert Embedder.load("org/toy").tokenizer.do_lower_case


@pytest.mark.parametrize("fault", [(503, ""), (404, "EntryNotFound"), "truncated"])
@pytest.mark.parametrize("name", ["modules.json", "pool/config.json", "tokenizer_config.json", "model.safetensors"])
def test_failed_download_raises_online_and_offline(hub, name, fault):
    hub.faults[name] = fault
    with pytest.raises(OSError, match=f"the download of {name} failed"):
        Embedder.load("org/toy")
    with pytest.raises(OSError, match=f"{name} is not in the cache"):
        Embedder.load("org/toy", local_files_only=True)
    hub.faults.clear()
    assert_matches_old_commit(Embedder.load("org/toy", "cpu"))


def test_file_unknown_to_the_cache_is_not_treated_as_absent(hub):
    for name in ("config.json", "model.safetensors", "vocab.txt"):
        huggingface_hub.hf_hub_download("org/toy", name)
    with pytest.raises(OSError, match=r"tokenizer_config\.json is not in the cache"):
        BertTokenizer.from_pretrained("org/toy", local_files_only=True)
    with pytest.raises(OSError, match=r"adapter_config\.json is not in the cache"):
        BertModel.from_pretrained("org/toy", local_files_only=True)
    assert BertModel.from_pretrained("org/toy", local_files_only=True, ignore_adapter=True).config.hidden_size == 32


def test_cache_of_earlier_minibert_release_loads_offline(hub, tmp_path):
    for name in FILES:
        huggingface_hub.hf_hub_download("org/toy", name)
    directory = tmp_path / "cache" / "models--org--toy" / ".no_exist" / OLD_COMMIT
    directory.mkdir(parents=True)
    (directory / "minibert-files.json").write_text(json.dumps(list(FILES)))
    assert_matches_old_commit(Embedder.load("org/toy", "cpu", local_files_only=True))


@pytest.mark.parametrize(
    ("faults", "options", "error_class", "message"),
    [
        ({"/resolve/": (401, "GatedRepo")}, {}, PermissionError, "the model is gated"),
        ({"safetensors": (401, "GatedRepo")}, {}, PermissionError, "the model is gated"),
        ({"/": (404, "RepoNotFound")}, {}, FileNotFoundError, "no such directory, and the hub has no such model"),
        ({"/": (404, "")}, {}, FileNotFoundError, "no such directory, and the hub has no such model"),
        ({}, {"revision": "v9"}, FileNotFoundError, "has no revision 'v9'"),
        ({}, {"local_files_only": True}, FileNotFoundError, "not in the cache"),
        ({"/": (503, "")}, {}, ConnectionError, "the hub returned HTTP status 503"),
    ],
)
def test_error_identifies_cause_of_failure(hub, faults, options, error_class, message):
    hub.faults = faults
    with pytest.raises(error_class, match=message):
        Embedder.load("org/toy", **options)


@pytest.mark.skipif(huggingface_hub.__version__.startswith("0."), reason="this huggingface_hub does not retry them")
@pytest.mark.parametrize("status", [429, 503])
def test_transient_error_is_retried(hub, status):
    hub.next_statuses = [status]
    assert_matches_old_commit(Embedder.load("org/toy", "cpu"))


@pytest.mark.parametrize("fault", ["timeout", (503, "")])
def test_cached_model_opens_when_hub_is_down(hub, fault, monkeypatch):
    Embedder.load("org/toy")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    hub.faults = {"/": fault}
    hub.requests.clear()
    started = time.monotonic()
    assert_matches_old_commit(Embedder.load("org/toy", "cpu"))
    assert time.monotonic() - started < huggingface_hub.constants.DEFAULT_ETAG_TIMEOUT
    assert set(hub.requests) == {"/org/toy/resolve/main/config.json"}
    with pytest.raises(ConnectionError):
        Embedder.load("org/toy", force_download=True)


def test_failed_update_leaves_previous_commit_loadable_by_revision(hub):
    Embedder.load("org/toy")
    hub.branches["main"] = NEW_COMMIT
    hub.faults = {"tokenizer_config.json": (503, "")}
    with pytest.raises(OSError, match=r"download of tokenizer_config\.json failed"):
        Embedder.load("org/toy")
    with pytest.raises(OSError, match=r"tokenizer_config\.json is not in the cache"):
        Embedder.load("org/toy", local_files_only=True)
    assert_matches_old_commit(Embedder.load("org/toy", "cpu", revision=OLD_COMMIT, local_files_only=True))


@pytest.mark.parametrize("commit", [SHA256_COMMIT, NESTED_COMMIT])
def test_sha256_commit_and_repository_without_top_level_config_load(hub, commit):
    hub.branches["main"] = commit
    assert_matches_old_commit(Embedder.load("org/toy", "cpu"))
    assert_matches_old_commit(Embedder.load("org/toy", "cpu", local_files_only=True))


def test_subfolder_loads(hub):
    hub.branches["main"] = NESTED_COMMIT
    for local_files_only in (False, True):
        model = BertModel.from_pretrained("org/toy", subfolder="encoder", local_files_only=local_files_only)
        assert model.hub_options["revision"] == NESTED_COMMIT


def test_adapter_on_the_hub_loads_with_the_revision_of_its_base_model(hub):
    base_weight = BertModel.from_pretrained(TOY).pooler.dense.weight
    for local_files_only in (False, True):
        embedder = Embedder.load("org/toy", "cpu", revision=ADAPTER_COMMIT, local_files_only=local_files_only)
        assert embedder.tokenizer.do_lower_case
        assert embedder.sentence_settings == Embedder.load("org/toy", "cpu", revision=NEW_COMMIT).sentence_settings
        model = BertModel.from_pretrained("org/toy", revision=ADAPTER_COMMIT, local_files_only=local_files_only)
        assert_close(model.pooler.dense.weight, base_weight + 3)


def test_use_auth_token_is_sent_as_the_token(hub):
    BertModel.from_pretrained("org/toy", use_auth_token="hf_mock")
    BertTokenizer.from_pretrained("org/toy", use_auth_token="hf_mock")
    assert hub.tokens == {"Bearer hf_mock"}


def test_fit_uses_tokenizer_from_commit_of_model(hub):
    model = BertForSequenceClassification.from_pretrained("org/toy", revision="v2", num_labels=2)
    Classifier.fit(*generate_reviews(20), model, max_steps=1, quiet=True)
    assert f"/org/toy/resolve/{NEW_COMMIT}/vocab.txt" in hub.requests
    assert not any(OLD_COMMIT in path for path in hub.requests)


def test_fit_uses_revision_and_does_not_save_token(hub, tmp_path):
    Classifier.fit(
        *generate_reviews(20), "org/toy", revision="v2", token="hf_mock", max_steps=1, quiet=True, out=tmp_path / "run"
    )
    assert hub.tokens == {"Bearer hf_mock"}
    assert not any(OLD_COMMIT in path for path in hub.requests)
    assert not any(b"hf_mock" in path.read_bytes() for path in (tmp_path / "run").iterdir())
