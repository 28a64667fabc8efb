"""`LLM`: blocking calls into a service whose event loop has a thread of its own."""

import asyncio
import contextlib
import logging
import os
import threading
import uuid
import weakref
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from typing import Any, Self, TypeVar

import uvloop
from tqdm import tqdm

from vlserve.config import DEFAULT_MODEL
from vlserve.errors import ApiError, UsageError, invalid
from vlserve.llm import bodies
from vlserve.llm.outputs import Collector, RequestError, RequestOutput
from vlserve.llm.params import SamplingParams
from vlserve.llm.settings import settings_from
from vlserve.protocols import openai
from vlserve.protocols.openai.schema import CHAT, COMPLETIONS
from vlserve.serving.body import parse
from vlserve.serving.engine import EngineBackend
from vlserve.serving.service import Service

log = logging.getLogger(__name__)

T = TypeVar("T")
Prompt = str | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None

RETRY_SECONDS = 1.0


class LLM:
    """A model in its own process, under the server's watchdog. Keywords are the flags of `serve`.

    Calls block, and may come from any thread or from a notebook's running event loop.
    """

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **flags: Any) -> None:
        """Raises `ValueError` if the model cannot be served so."""
        self._service = Service(EngineBackend(settings_from({"model": os.fspath(model), **flags})))
        self._loop = uvloop.new_event_loop()
        # The engine dies with the thread that started it, so this one lasts until `close`.
        thread = threading.Thread(target=self._loop.run_forever, name="vlserve", daemon=True)
        thread.start()
        # One thread, because Pillow cannot load a picture that two inputs share in two at once.
        self._encoder = ThreadPoolExecutor(1, "vlserve-inputs")
        self._retrying, self._ended = asyncio.Lock(), asyncio.Event()
        self._close = weakref.finalize(self, _stop, self._service, self._loop, thread)
        try:
            self._run(self._service.start())
        except BaseException as error:
            self.close()
            if isinstance(error, UsageError):
                raise ValueError(str(error)) from None
            raise

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation or a list of them. The results are in the same order."""
        fields = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
            "mm_processor_kwargs": mm_processor_kwargs,
        }
        if isinstance(messages, str | Mapping):
            raise TypeError("messages must be a list of messages, or a list of such lists.")
        inputs = [messages] if messages and isinstance(messages[0], Mapping) else messages
        encode = partial(bodies.chat, fields=fields)
        return self._answer_all(CHAT, encode, inputs, sampling_params, use_tqdm)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Continues one prompt or a list of them, with no chat template."""
        inputs = [prompts] if isinstance(prompts, str | Mapping) else prompts
        encode = partial(bodies.completion, fields={"mm_processor_kwargs": mm_processor_kwargs})
        return self._answer_all(COMPLETIONS, encode, inputs, sampling_params, use_tqdm)

    def close(self) -> None:
        """Ends the engine and frees its memory. Leaving a `with` block or the program does too."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _answer_all(
        self,
        endpoint: str,
        encode: Callable[[Any, SamplingParams], bytes],
        inputs: Sequence[Any],
        params: Params,
        show: bool,
    ) -> list[RequestOutput]:
        each = (
            params if isinstance(params, Sequence) else [params or SamplingParams()] * len(inputs)
        )
        if len(each) != len(inputs):
            raise ValueError(f"There are {len(inputs)} inputs and {len(each)} SamplingParams.")
        if not all(isinstance(sampling, SamplingParams) for sampling in each):
            raise TypeError("sampling_params must be vlserve's SamplingParams, or a list of them.")
        results = [
            RequestOutput(request_id=f"req_{uuid.uuid4().hex}", prompt=_text(i)) for i in inputs
        ]
        pending = zip(inputs, each, results, strict=True)
        bar = tqdm(desc="Answering", total=len(inputs), unit="input", disable=not show)

        async def work() -> None:
            for given, sampling, result in pending:
                await self._answer(endpoint, partial(encode, given, sampling), result)
                self._ended.set()
                bar.update()

        async def work_together() -> None:
            # The extra quarter is being prepared, and keeps the engine full meanwhile.
            count = min(len(inputs), self._service.settings.max_num_seqs * 5 // 4 + 1)
            await asyncio.gather(*(work() for _ in range(count)))

        with bar:
            self._run(work_together())
        if failed := [(i, result.error) for i, result in enumerate(results) if result.error]:
            message = "%d of %d inputs failed. The first is number %d: %s"
            log.warning(message, len(failed), len(results), *failed[0])
        return results

    async def _answer(
        self, endpoint: str, encode: Callable[[], bytes], result: RequestOutput
    ) -> None:
        try:
            data = await self._loop.run_in_executor(self._encoder, _encoded, encode)
            body, nbytes = await parse(data), len(data)
            del data
            while True:
                request = openai.read(endpoint, body)
                request.id, request.nbytes = result.request_id, nbytes
                request.tools = None  # the template still lists them, and calls stay in the text
                try:
                    return await self._service.generate(request, Collector(result).add)
                except ApiError as error:
                    if error.status != 429:
                        raise
                await self._wait_for_room()
        except ApiError as error:
            result.error = RequestError(error.message, error.status, error.code)

    async def _wait_for_room(self) -> None:
        """Each input that ends lets one try again, since every try decodes its images anew."""
        async with self._retrying:
            self._ended.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._ended.wait(), RETRY_SECONDS)

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        if not self._close.alive:
            work.close()
            raise RuntimeError("This LLM has been closed.")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        except CancelledError:
            raise RuntimeError("This LLM was closed during the call.") from None
        finally:
            future.cancel()  # after Ctrl-C, this stops the call's work in the engine


def _encoded(encode: Callable[[], bytes]) -> bytes:
    try:
        return encode()
    except ApiError:
        raise
    except Exception as error:  # the caller's objects may raise anything, as a lazy image does
        raise invalid(f"The input cannot be read: {error!r}") from None


def _text(prompt: object) -> str | None:
    text = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
    return text if isinstance(text, str) else None


def _stop(service: Service, loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    async def stop() -> None:
        await service.stop()
        calls = asyncio.all_tasks() - {asyncio.current_task()}  # other threads wait for them
        for call in calls:
            call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)

    stopped = asyncio.run_coroutine_threadsafe(stop(), loop)
    stopped.add_done_callback(lambda _: loop.call_soon_threadsafe(loop.stop))
    if thread is not threading.current_thread():  # the collector may run anywhere
        thread.join()
        loop.close()
