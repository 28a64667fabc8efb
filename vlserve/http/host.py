"""Runs an app on uvicorn, on a socket that is bound before anything slow begins."""

import asyncio
import contextlib
import errno
import functools
import logging
import signal
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from typing import cast

import uvicorn

from vlserve.config import Settings
from vlserve.errors import UsageError
from vlserve.http.asgi import App
from vlserve.http.connections import STALL_SECONDS, Connections, connection_limit
from vlserve.http.protocol import Http
from vlserve.http.rebinding import is_loopback
from vlserve.resources import raise_file_limit

log = logging.getLogger(__name__)

BACKLOG = 2048
# For the last bytes of replies, once the requests have ended.
FLUSH_SECONDS = 3


def listen(settings: Settings) -> socket.socket:
    host, port = settings.host.strip("[]"), settings.port
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server(
            (host, port), family=family, backlog=BACKLOG, dualstack_ipv6=host == "::"
        )
    except (OSError, ValueError, TypeError) as error:
        number = getattr(error, "errno", None)
        if number == errno.EADDRINUSE:
            reason = "the port is in use. Choose another with --port; 0 picks a free one"
        elif number == errno.EACCES:
            reason = "permission denied. Choose a --port of 1024 or more"
        else:
            reason = "that is not an address of this machine. Use --host 127.0.0.1 or 0.0.0.0"
        raise UsageError(f"cannot listen on {host}:{port}: {reason}.") from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Closing a connection waits for its last bytes, which a stalled client never takes.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(2000 * STALL_SECONDS))
    raise_file_limit()
    return listener


def warn_if_open(settings: Settings) -> None:
    if not settings.api_key and not is_loopback(settings.host):
        log.warning(
            "Listening on %s with no --api-key: whoever can connect may use the server and read "
            "its files.",
            settings.host,
        )


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def stop_signals() -> asyncio.Queue[int]:
    """From now on SIGINT and SIGTERM only arrive here."""
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    return signals


@contextlib.asynccontextmanager
async def hosting(
    app: App,
    listener: socket.socket,
    settings: Settings,
    half_full: Callable[[], bool] = lambda: False,
) -> AsyncIterator[Connections]:
    connections = Connections(
        connection_limit(settings), settings.keep_alive_timeout, settings.max_queued_bytes
    )
    if connections.request_limit < settings.max_num_seqs + settings.max_queued_requests:
        message = "The limit on open files allows %d requests at once. Raise it with `ulimit -n`."
        log.warning(message, connections.request_limit)
    config = uvicorn.Config(
        app,
        http=cast(type[Http], functools.partial(Http, connections)),
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_graceful_shutdown=FLUSH_SECONDS,
    )
    server = _Uvicorn(config)
    serving = asyncio.create_task(server.serve([listener]))
    watching = asyncio.create_task(connections.watch(half_full))
    try:
        yield connections
    finally:
        server.should_exit = True
        await serving
        watching.cancel()


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would close the port at the first signal, and probes must see the drain."""
        yield
