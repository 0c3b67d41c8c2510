"""Backbones in timm's directory format, and a mock Hugging Face Hub on loopback that serves them."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import unquote

import pytest
from huggingface_hub import constants
from models import create_random_model
from timm.models import save_for_hf

TINY_VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}


def save_backbone(directory, name="vit_tiny_patch16_224", arguments=TINY_VIT, seed=0):
    """Write config.json and model.safetensors, and return the model."""
    model = create_random_model(name, seed, **arguments)
    save_for_hf(model, directory, safe_serialization=True)
    return model


@contextmanager
def edit_config(directory):
    path = directory / "config.json"
    config = json.loads(path.read_text())
    yield config
    path.write_text(json.dumps(config))


class _RequestHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = unquote(self.path)
        self.server.requested_paths.append(path)
        content = self.server.files.get(path, b"")
        self.send_response(200 if content else 404)
        if not content:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", self.server.get_commit_hash())
        self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        path = unquote(self.path)
        if path not in self.server.truncated_paths:
            self.wfile.write(self.server.files.get(path, b""))

    def log_message(self, *arguments):
        pass


class MockHub(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.files = {}
        self.requested_paths = []
        self.truncated_paths = set()  # The connection closes before the body of these is sent.

    def publish(self, repository, directory, revision="main"):
        for path in directory.iterdir():
            self.files[f"/{repository}/resolve/{revision}/{path.name}"] = path.read_bytes()

    def get_commit_hash(self):
        return hashlib.sha1(b"".join(self.files.values())).hexdigest()


@contextmanager
def serve_mock_hub(cache_directory):
    """Redirect this process's Hub client to a new `MockHub`, with an empty cache and no token."""
    with MockHub() as hub, pytest.MonkeyPatch.context() as patch:
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        url_template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        patch.setattr(constants, "ENDPOINT", endpoint)
        patch.setattr(constants, "HF_HUB_CACHE", str(cache_directory))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        for timeout_name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):  # Set by the environment.
            patch.setattr(constants, timeout_name, 10)
        patch.setenv("no_proxy", "127.0.0.1")
        thread = threading.Thread(target=hub.serve_forever, kwargs={"poll_interval": 0.01})
        thread.start()
        try:
            yield hub
        finally:
            hub.shutdown()
            thread.join()
