"""Has Ray's router prefer or avoid one replica."""

from ray.serve.request_router import FIFOMixin, PendingRequest, RequestRouter, RunningReplica


def prefer(replica: str) -> str:
    return f"+{replica}"


def avoid(replica: str) -> str:
    return f"-{replica}"


class HintedRouter(FIFOMixin, RequestRouter):  # type: ignore[misc]
    """Ray picks the least loaded replica of the first rank that has room.

    The hint, from `prefer` or `avoid`, travels as the request's session id.
    """

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        hint = ""
        if pending_request is not None:
            pending_request.routing_context.should_backoff = True
            hint = pending_request.metadata.session_id or ""
        first = [
            replica
            for replica in candidate_replicas
            if (replica.replica_id.unique_id == hint[1:]) == hint.startswith("+")
        ]
        return [first, candidate_replicas] if first else [candidate_replicas]
