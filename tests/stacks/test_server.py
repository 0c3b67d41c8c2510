"""examples/server.py on loopback, under 16 concurrent clients, while its adapters are replaced."""

import io
import json
import runpy
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import pytest
import timm
import torch
from models import create_vit, randomize_trainable_parameters
from PIL import Image

import hyperpeft

uvicorn = pytest.importorskip("uvicorn")

CLIENT_COUNT, REQUESTS_PER_CLIENT = 16, 12
NAMES, VERSIONS = ("hyper", "token", "arc"), (0, 1)


def create_model():
    model = create_vit()
    model.pretrained_cfg = model.pretrained_cfg | {"input_size": (3, 32, 32)}
    return model


def encode_png(image):
    image.save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


@torch.no_grad()
def test_every_response_is_that_of_one_version_of_its_adapter(tmp_path):
    images = [Image.fromarray(torch.randint(256, (40, 40, 3)).byte().numpy()) for _ in range(CLIENT_COUNT)]
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(create_model()))
    expected = {}
    for name in NAMES:
        for version in VERSIONS:
            model = hyperpeft.inject(create_model(), adapter=name)
            model.reset_classifier(len(expected) + 2)  # The class count identifies the version.
            expected[name, version] = randomize_trainable_parameters(model)(
                torch.stack([*map(transform, images)])
            )
            hyperpeft.save_adapter(model, tmp_path / f"version{version}" / name / "adapter.safetensors")
    directory = shutil.copytree(tmp_path / "version0", tmp_path / "served")
    model, batch_sizes = create_model(), []
    model.register_forward_hook(lambda module, args, output: batch_sizes.append(len(output)))
    app = runpy.run_path(str(Path(__file__).parents[2] / "examples/server.py"))["create_app"](
        model, directory
    )
    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    server_thread = threading.Thread(target=server.run, args=([listener],), daemon=True)

    def send_request(method, path, body=None):
        connection = HTTPConnection(*listener.getsockname(), timeout=60)
        connection.request(method, path, body)
        response = connection.getresponse()
        result = response.status, json.loads(response.read())
        connection.close()
        return result

    def run_client(index):
        """Returns the versions that answered. The first client of each adapter also replaces it."""
        versions, name = set(), NAMES[index % len(NAMES)]
        for step in range(REQUESTS_PER_CLIENT):
            if index < len(NAMES) and step % 3 == 1:
                version = step % 2
                shutil.copytree(tmp_path / f"version{version}" / name, directory / name, dirs_exist_ok=True)
                assert send_request("PUT", f"/adapters/{name}")[0] == 200
            status, logits = send_request("POST", f"/adapters/{name}/logits", encode_png(images[index]))
            assert status == 200
            [version] = [each for each in VERSIONS if expected[name, each].shape[1] == len(logits)]
            torch.testing.assert_close(
                torch.tensor(logits), expected[name, version][index], rtol=1e-3, atol=1e-4
            )
            versions.add((name, version))
        return versions

    server_thread.start()
    try:
        with ThreadPoolExecutor(CLIENT_COUNT) as pool:
            assert set().union(*pool.map(run_client, range(CLIENT_COUNT))) == set(expected)
        assert send_request("POST", "/adapters/unknown/logits", b"")[0] == 404
        assert send_request("POST", "/adapters/arc/logits", b"not an image")[0] == 400
        assert send_request("PUT", "/adapters/unknown")[0] == 400
    finally:
        server.should_exit = True
        server_thread.join(60)
        listener.close()
    assert sum(batch_sizes) == CLIENT_COUNT * REQUESTS_PER_CLIENT
    assert max(batch_sizes) > 1
