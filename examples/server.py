"""Serve many adapters from one backbone, and batch concurrent requests across them.

pip install fastapi uvicorn
python examples/server.py adapters                                   # adapters/NAME/adapter.safetensors
curl --data-binary @cat.jpg localhost:8000/adapters/pets/logits
curl -X PUT localhost:8000/adapters/pets                             # Load or replace it from the directory.
"""

import argparse
import asyncio
import io
from contextlib import asynccontextmanager
from pathlib import Path

import timm
import torch
import uvicorn
from fastapi import FastAPI, HTTPException, Request
from PIL import Image

import hyperpeft

MODEL_NAME = "vit_base_patch16_224.augreg_in21k"
MAX_BATCH_SIZE = 64


def create_app(model: torch.nn.Module, directory: Path) -> FastAPI:
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model.eval()))
    device = next(model.parameters()).device
    loaded_names: set[str] = set()
    queue: asyncio.Queue[tuple[str, torch.Tensor, asyncio.Future]] = asyncio.Queue(16 * MAX_BATCH_SIZE)

    def load_adapter(name: str) -> None:
        hyperpeft.load_adapter(model, directory / name, name=name, activate=False, replace=True)
        loaded_names.add(name)

    def decode_image(data: bytes) -> torch.Tensor:
        return transform(Image.open(io.BytesIO(data)).convert("RGB"))

    @torch.inference_mode()
    def compute_logits(names: tuple[str, ...], images: tuple[torch.Tensor, ...]) -> list[list[float]]:
        with hyperpeft.select_adapters(model, names):
            logits = model(torch.stack(images).to(device)).cpu()
        return [row[row != -torch.inf].tolist() for row in logits]

    async def run_batches() -> None:
        while True:  # A batch consists of the requests that arrived during the previous one.
            batch = [await queue.get()]
            batch += [queue.get_nowait() for _ in range(min(queue.qsize(), MAX_BATCH_SIZE - 1))]
            names, images, futures = zip(*batch, strict=True)
            task = asyncio.create_task(asyncio.to_thread(compute_logits, names, images))
            await asyncio.wait([task])
            for index, future in enumerate(futures):
                if not future.cancelled():
                    future.set_result((task, index))

    @asynccontextmanager
    async def run_lifespan(app: FastAPI):
        for path in sorted(directory.glob("*/adapter.safetensors")):
            load_adapter(path.parent.name)
        batcher = asyncio.create_task(run_batches())
        yield
        batcher.cancel()

    app = FastAPI(lifespan=run_lifespan)

    @app.put("/adapters/{name}")
    def reload_adapter(name: str) -> None:  # FastAPI runs this in a thread, while requests continue.
        try:
            load_adapter(name)
        except (OSError, ValueError) as error:
            raise HTTPException(400, str(error)) from None

    @app.post("/adapters/{name}/logits")
    async def predict(name: str, request: Request) -> list[float]:
        if name not in loaded_names:
            raise HTTPException(404, f"no adapter {name!r}")
        try:
            image = await asyncio.to_thread(decode_image, await request.body())
        except OSError:
            raise HTTPException(400, "the request body is not a readable image") from None
        future = asyncio.get_running_loop().create_future()
        await queue.put((name, image, future))
        task, index = await future
        return task.result()[index]  # Raises if the batch failed.

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    model = timm.create_model(MODEL_NAME, pretrained=True).to("cuda" if torch.cuda.is_available() else "cpu")
    uvicorn.run(create_app(model, parser.parse_args().directory), host="127.0.0.1", port=8000)
