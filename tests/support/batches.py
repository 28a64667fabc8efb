"""Batch files, and the batch routes in this process with a scripted model behind them."""

import asyncio
import json
import time
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
from litestar import Litestar, Response

from tests.support.chats import CHAT
from vlserve.batches import Batches
from vlserve.config import Settings
from vlserve.errors import ApiError

FINAL = ("completed", "failed", "expired", "cancelled")


def line(custom_id, text=None, **body):
    messages = [{"role": "user", "content": custom_id if text is None else text}]
    body = {"messages": messages, **body}
    return {"custom_id": custom_id, "method": "POST", "url": CHAT, "body": body}


def jsonl(lines):
    return "".join(json.dumps(item, ensure_ascii=False) + "\n" for item in lines).encode()


def parse(data):
    return [json.loads(text) for text in data.decode().splitlines()]


def content(result):
    return result["response"]["body"]["choices"][0]["message"]["content"]


def stand_in_checkpoint(folder, name="model-a"):
    """Its name decides its weights."""
    folder = Path(folder) / name
    folder.mkdir(exist_ok=True)
    (folder / "model.safetensors").write_bytes(name.encode() * 1000)
    return SimpleNamespace(name=name, folder=str(folder), vision=None)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


class Model:
    """Answers in capitals. A prompt that begins with "hold" waits for `release`."""

    def __init__(self):
        self.asked = []
        self.open = 0
        self.release = asyncio.Event()
        self.failures = {}  # prompt: what to raise at each attempt

    async def complete(self, endpoint, body, request_id, *, background):
        assert background
        text = json.loads(body)["messages"][0]["content"]
        self.asked.append(text)
        self.open += 1
        try:
            if self.failures.get(text):
                raise self.failures[text].pop(0)
            if text.startswith("hold"):
                await self.release.wait()
        finally:
            self.open -= 1
        usage = {"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 5}
        usage["prompt_tokens_details"] = {"cached_tokens": 1}
        return {"choices": [{"message": {"content": text.upper()}}], "usage": usage}


class Api:
    def __init__(self, http, model, folder):
        self.http = http
        self.model = model
        self.contents = folder / "data/batches/files"

    async def ok(self, method, path, **options):
        response = await self.http.request(method, path, **options)
        assert response.status_code == 200, response.text
        return response.json()

    async def upload(self, data, name="in.jsonl", **fields):
        fields = {"purpose": "batch", **fields}
        return await self.ok("POST", "/v1/files", files={"file": (name, data)}, data=fields)

    async def submit(self, lines, **fields):
        file = await self.upload(lines if isinstance(lines, bytes) else jsonl(lines))
        body = {"input_file_id": file["id"], "endpoint": CHAT, "completion_window": "24h"}
        return await self.ok("POST", "/v1/batches", json=body | fields)

    async def cancel(self, batch):
        return await self.ok("POST", f"/v1/batches/{batch['id']}/cancel")

    async def wait(self, batch, condition=lambda batch: batch["status"] in FINAL):
        async with asyncio.timeout(60):
            while not condition(batch := await self.ok("GET", f"/v1/batches/{batch['id']}")):
                await asyncio.sleep(0.005)
        return batch

    async def wait_completed(self, batch, count):
        return await self.wait(batch, lambda batch: batch["request_counts"]["completed"] >= count)

    async def results(self, batch, kind="output"):
        """By custom_id, each of which must be there once."""
        if (file_id := batch[f"{kind}_file_id"]) is None:
            return {}
        results = parse((await self.http.get(f"/v1/files/{file_id}/content")).content)
        by_id = {result["custom_id"]: result for result in results}
        assert len(by_id) == len(results)
        return by_id


@asynccontextmanager
async def serving(folder, name="model-a", clock=time.time, concurrency=None, **settings):
    model = Model()
    settings = Settings(data_dir=str(folder / "data"), **settings)
    batches = Batches(settings, model.complete, concurrency, clock)
    app = Litestar(
        batches.routes,
        exception_handlers={ApiError: lambda _, e: Response(e.body(), status_code=e.status)},
        openapi_config=None,
        logging_config=None,
    )
    await batches.start(stand_in_checkpoint(folder, name))
    try:
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(app), base_url="http://x"
        ) as http:
            yield Api(http, model, folder)
    finally:
        await batches.stop()
