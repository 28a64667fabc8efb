"""The one process in front of the replicas. It holds the key and owns the batch store."""

import asyncio
import contextlib

from ray.serve.handle import DeploymentHandle

from vlserve import playground
from vlserve.batches import Batches
from vlserve.config import Settings
from vlserve.http.app import create_app
from vlserve.replicas.pool import Pool


class Ingress:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.pool = Pool(settings)
        self._batches = Batches(settings, self.pool.complete)
        self.app = create_app(self.pool, [*playground.routes, *self._batches.routes])

    async def connect(self, replicas: DeploymentHandle) -> None:
        await self.pool.connect(replicas)
        await self._batches.start(await replicas.checkpoint.remote())

    async def drain(self) -> None:
        self.pool.draining = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.settings.drain_timeout):
                await asyncio.shield(self._batches.stop())
                await self.pool.drain()

    async def stop(self) -> None:
        await self._batches.stop()
        await self.pool.stop()
