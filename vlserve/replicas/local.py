"""A private Ray on this machine."""

import logging
import os
import secrets
from unittest import mock

from vlserve.children import shielded

# Ray reads these when it is first imported.
PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: the node's address is loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",  # a frozen one cannot drain
    "RAY_worker_niceness": "0",  # at Ray's 15, any other process takes an engine's cores
    "RAY_DEDUP_LOGS": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}


def configure() -> None:
    """Call before Ray is imported."""
    for name, value in (PRIVATE | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}).items():
        os.environ.setdefault(name, value)


def start(cores: int) -> str:
    """Returns its address. It ends with this process."""
    import ray
    from ray._private.node import Node

    # Without a dashboard, Ray's API server has only usage statistics to run, and that module asks
    # the clouds' metadata addresses who hosts it even when the statistics are off.
    with mock.patch.object(Node, "start_api_server"), shielded():
        context = ray.init(
            address="local",
            num_cpus=cores,
            include_dashboard=False,
            object_store_memory=1 << 30,
            logging_level=logging.ERROR,
        )
    return str(context.address_info["gcs_address"])


def has_died() -> bool:
    from ray._private import worker

    return any(kind in ("raylet", "gcs_server") for kind, _ in worker._global_node.dead_processes())
