"""Engines as replicas of a Ray Serve deployment, behind one ingress."""

import importlib.util
import os

from vlserve.config import Settings
from vlserve.errors import UsageError
from vlserve.replicas import local
from vlserve.serving.backend import Backend

if importlib.util.find_spec("ray") is None:
    raise UsageError("--replicas needs Ray Serve: pip install 'vlserve[ray]'")


def backend(settings: Settings) -> Backend:
    """Replicas on the Ray at `RAY_ADDRESS`, or on a private one."""
    address = os.environ.get("RAY_ADDRESS")
    if not address:
        local.configure()
    from vlserve.replicas.cluster import Cluster

    return Cluster(settings, address)
