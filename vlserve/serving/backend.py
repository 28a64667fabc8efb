"""Whatever answers requests: our engine, replicas of it, or another engine."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable

from vlserve.config import Settings
from vlserve.journal.records import Incident
from vlserve.messages import Load
from vlserve.metrics import Metrics
from vlserve.served import Served
from vlserve.serving.events import Emit
from vlserve.serving.request import Json, Request
from vlserve.supervisor.admission import Admission


class Backend(ABC):
    """A `Service` calls it, between `start` and `stop`, and adds limits, deadlines and records."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.model_name = settings.model_name
        self.metrics = Metrics(self.model_name)
        self.admission = Admission(settings)
        self.given_up = asyncio.Event()
        self.on_fault: Callable[[Incident], None] = lambda _: None  # for the capture
        self.details: dict[str, str] = {}  # once started: the device, number format and the like

    @abstractmethod
    async def find_model(self) -> Served:
        """Comes before `start`. Either may raise `UsageError`."""

    @abstractmethod
    async def start(self) -> None:
        """Returns when requests can be served."""

    @abstractmethod
    async def stop(self) -> None:
        """Called however far the start came."""

    @abstractmethod
    async def generate(self, request: Request, emit: Emit) -> None:
        """Emits the whole answer or raises `ApiError`. Cancelling it stops the work."""

    @abstractmethod
    async def tokenize(self, request: Request) -> Json:
        """The reply of /tokenize, which has at least a `count`."""

    @abstractmethod
    async def health(self) -> Json:
        """Called at any time. It has at least a `status` and `restarts`."""

    @abstractmethod
    async def model_card(self) -> Json: ...

    @abstractmethod
    def describe(self) -> str:
        """For the line that says that the server is ready."""

    @property
    def load(self) -> Load:
        return Load(running=self.admission.live + self.admission.background)

    async def render_metrics(self) -> bytes:
        return self.metrics.render()
