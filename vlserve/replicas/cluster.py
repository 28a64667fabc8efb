"""`vlserve serve --replicas`: this process is the ingress, and Ray Serve runs the replicas."""

import asyncio
import logging
import os
import re
import signal

import ray
from msgspec import structs
from ray import serve
from ray.serve.handle import DeploymentHandle

from vlserve.checkpoint import checkpoint_for
from vlserve.config import Settings
from vlserve.errors import UsageError
from vlserve.replicas import local
from vlserve.replicas.application import QUIET, replicas
from vlserve.replicas.pool import ReplicaPool
from vlserve.resources import usable_cores
from vlserve.spec import Checkpoint

log = logging.getLogger(__name__)


class Cluster(ReplicaPool):
    """A pool that deploys its own replicas."""

    def __init__(self, settings: Settings, address: str | None) -> None:
        super().__init__(settings, None)
        self._address = address
        self._count = settings.replicas or 1
        self._name = f"vlserve-{os.uname().nodename}-{os.getpid()}"
        self._deployed = False
        self._watcher: asyncio.Task[None] | None = None

    async def find_model(self) -> Checkpoint:
        if not self._address:  # once for all replicas, with progress and with clear errors
            await asyncio.to_thread(checkpoint_for, self.settings)
        handler = signal.getsignal(signal.SIGTERM)
        self._join()
        signal.signal(signal.SIGTERM, handler)  # Ray's own would exit without draining
        self._handle = await asyncio.to_thread(self._deploy)
        if not self._address:
            self._watcher = asyncio.create_task(self._watch_local_ray())
        return await super().find_model()

    async def stop(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        if self._deployed:
            await asyncio.to_thread(serve.delete, self._name)
        ray.shutdown()

    def describe(self) -> str:
        where = f"the Ray at {self._address}" if self._address else "a local Ray"
        return f"{self._count} replicas on {where}"

    async def _watch_local_ray(self) -> None:
        """Ray goes on replacing replicas, but nothing replaces a local Ray."""
        while not local.has_died():
            await asyncio.sleep(1)
        log.error("The server gives up: its Ray has died.")
        self._deployed = False
        self.given_up.set()

    def _join(self) -> None:
        """On the main thread: a local Ray's processes die with the thread that started them."""
        if not self._address:
            local.start(max(usable_cores(), self._count * (self.settings.threads or 1)))
            return
        try:
            ray.init(address=self._address, logging_level=logging.ERROR)
        except (ConnectionError, ValueError) as error:
            raise UsageError(f"Cannot join the Ray at {self._address}: {error}") from None

    def _deploy(self) -> DeploymentHandle:
        settings = structs.replace(self.settings, data_dir=str(self.settings.data_folder))
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        application = replicas(settings, *share(settings, nodes, may_grow=bool(self._address)))
        # The controller would print a traceback for each try of each replica at a wrong flag.
        serve.start(proxy_location="Disabled", logging_config=QUIET | {"log_level": "CRITICAL"})
        self._deployed = True
        try:
            return serve.run(application, name=self._name, route_prefix=None)
        except RuntimeError as error:
            deployments = serve.status().applications[self._name].deployments
            story = "\n".join([str(error), *(status.message for status in deployments.values())])
            reasons = re.findall(r"UsageError: (.*)", story)
            raise UsageError(reasons[-1] if reasons else f"No replica started: {story}") from None


def share(settings: Settings, nodes: list[dict[str, float]], may_grow: bool) -> tuple[int, int]:
    """The cores and GPUs of one replica. On a cluster that `may_grow`, it waits for them."""
    count, ranks = settings.replicas or 1, settings.tensor_parallel_size
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    if settings.device.startswith("cuda") or (settings.device == "auto" and gpus > 0):
        if gpus < count * ranks and not may_grow:
            fewer = f": use --replicas {gpus // ranks}" if gpus >= ranks else ""
            raise UsageError(f"This needs {count * ranks} GPUs, and there are {gpus}{fewer}.")
        return settings.threads or 1, ranks
    sizes = [int(node.get("CPU", 0)) for node in nodes]
    fitting = (n for n in range(max(sizes), 0, -1) if sum(s // n for s in sizes) >= count)
    return settings.threads or next(fitting, 1), 0
