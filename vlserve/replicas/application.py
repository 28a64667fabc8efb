"""The Ray Serve application, which config files name as `vlserve.replicas.application:build`."""

import os
from typing import Any

import msgspec
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle

from vlserve.config import Settings
from vlserve.errors import UsageError
from vlserve.http.asgi import App
from vlserve.logs import setup_logging
from vlserve.replicas.pool import ReplicaPool
from vlserve.replicas.replica import Replica
from vlserve.replicas.router import HintedRouter
from vlserve.server import Server

QUIET = {"enable_access_log": False, "log_level": "WARNING"}


def build(args: dict[str, Any]) -> serve.Application:
    """`args` are the flags of `vlserve serve`, written with underscores."""
    if unknown := sorted(args.keys() - set(Settings.__struct_fields__)):
        raise UsageError(f"Unknown arguments: {', '.join(unknown)}.")
    settings = msgspec.convert(args, Settings, strict=False)
    gpus = settings.tensor_parallel_size if settings.device.startswith("cuda") else 0
    front = serve.deployment(
        serve.ingress()(_ServedIngress),
        name="Ingress",
        num_replicas=1,
        max_ongoing_requests=1_000_000,  # the replicas refuse what is too much
        # On the head node, so that after a restart it finds the batch store on its disk again.
        ray_actor_options={"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}},
        graceful_shutdown_timeout_s=settings.drain_timeout,
        logging_config=QUIET,
    )
    return front.bind(settings, replicas(settings, settings.threads or 1, gpus))


def replicas(settings: Settings, cores: float, gpus: int) -> serve.Application:
    return serve.deployment(
        Replica,
        name="Replica",
        num_replicas=settings.replicas or 1,
        ray_actor_options={"num_cpus": cores, "num_gpus": gpus},
        # Room for a full engine, its queue and batch lines, so that a replica says 429 itself.
        max_ongoing_requests=4 * settings.max_num_seqs + settings.max_queued_requests + 8,
        request_router_config=RequestRouterConfig(request_router_class=HintedRouter),
        health_check_period_s=2,
        health_check_timeout_s=10,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=max(1.0, settings.drain_timeout),
        max_constructor_retry_count=3,
        logging_config=QUIET,
    ).bind(settings.without_secrets())


class _ServedIngress:
    async def __init__(self, settings: Settings, replicas: DeploymentHandle) -> None:  # type: ignore[misc]
        setup_logging()
        # So that the key need not stand in a config file.
        key = settings.api_key or os.environ.get("VLSERVE_API_KEY")
        key = key and (key.strip() or key)  # one from a secret's file ends in a line break
        self._server = Server(ReplicaPool(msgspec.structs.replace(settings, api_key=key), replicas))
        await self._server.start()

    def __serve_build_asgi_app__(self) -> App:
        return self._server.app

    async def __del__(self) -> None:
        await self._server.stop()
