"""One request with a body, from its first byte to the last of its answer."""

import asyncio
import json
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

from saliq.serving import limits
from saliq.serving.answers import Answer
from saliq.serving.errors import ApiError, as_api_error
from saliq.serving.metrics import Metrics
from saliq.serving.prompts import Job, Prompts
from saliq.serving.quota import Quota
from saliq.serving.schemas import ApiRequest
from saliq.serving.syntax import Json
from saliq.serving.worker import EngineThread, Mailbox

_CLIENT_LEFT = 499
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


@dataclass(frozen=True)
class Services:
    """`reader` is the one thread that parses requests, so that the event loop stays free.

    `places` bounds the replies that are running or waiting, and `memory` their bodies and pixels.
    """

    prompts: Prompts
    worker: EngineThread
    places: Quota
    memory: Quota
    metrics: Metrics
    reader: Executor
    spell: Callable[[int], bytes]
    send_seconds: float


@dataclass(frozen=True)
class Endpoint:
    """An ASGI application that has the model write."""

    path: str
    parse: Callable[[bytes], ApiRequest]
    answer_type: type[Answer]
    services: Services

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = await _Exchange(self, HttpRequest(scope, receive), send).run()
        self.services.metrics.requests.labels(self.path, str(status)).inc()


async def look_up(
    services: Services, find: Callable[[Prompts, bytes], Json], http: HttpRequest
) -> Response:
    """Answers a request that needs the tokenizer alone."""
    with services.memory.share() as take_memory:
        try:
            body = await _read_body(http, take_memory)
        except ClientDisconnect:
            return Response(status_code=_CLIENT_LEFT)
        loop = asyncio.get_running_loop()
        return JSONResponse(
            await loop.run_in_executor(services.reader, find, services.prompts, body)
        )


class _Exchange:
    def __init__(self, endpoint: Endpoint, http: HttpRequest, send: Send) -> None:
        self._endpoint, self._services = endpoint, endpoint.services
        self._http, self._send_unhurried = http, send
        self._arrival = time.monotonic()
        self._streamed: Answer | None = None

    async def run(self) -> int:
        """Returns the status to count."""
        services = self._services
        try:
            with services.places.share() as take_places, services.memory.share() as take_memory:
                take_places(1)
                body = await _read_body(self._http, take_memory)
                work = self._answer(body, take_places, take_memory)
                last_words = await _while_connected(work, self._http.receive)
            await self._finish(last_words)
        except ClientDisconnect:
            return _CLIENT_LEFT
        except Exception as error:
            failure = as_api_error(error)
            with suppress(ClientDisconnect):
                await self._fail(failure)
            return failure.status
        services.metrics.request_seconds.observe(time.monotonic() - self._arrival)
        return 200

    async def _answer(
        self, body: bytes, take_places: Callable[[int], None], take_memory: Callable[[int], None]
    ) -> bytes:
        """Sends all but the end, after which the server would report the client gone."""
        services, loop = self._services, asyncio.get_running_loop()
        job = await loop.run_in_executor(services.reader, self._prepare, body)
        take_places(len(job.choices) - 1)
        take_memory(job.media_bytes)
        answer = self._endpoint.answer_type(job, services.prompts.names[0], services.spell)
        with services.worker.writing(job.choices) as mailbox:
            await self._take_outputs(mailbox, answer)
            services.metrics.first_token_seconds.observe(time.monotonic() - self._arrival)
            while not answer.is_complete:
                await self._take_outputs(mailbox, answer)
        return answer.end_of_stream if job.request.stream else json.dumps(answer.whole()).encode()

    def _prepare(self, body: bytes) -> Job:
        job = self._services.prompts.job(self._endpoint.parse(body))
        if len(job.choices) > (places := self._services.places.total):
            raise ApiError(400, f"The queue has room for at most {places} choices.", "n")
        return job

    async def _take_outputs(self, mailbox: Mailbox, answer: Answer) -> None:
        letters = [await mailbox.get(), *(mailbox.get_nowait() for _ in range(mailbox.qsize()))]
        events: list[Json] = []
        for index, outputs in letters:
            if isinstance(outputs, ApiError):
                await self._stream(answer, events)
                raise outputs
            events += answer.add(index, outputs)
        await self._stream(answer, events)

    async def _stream(self, answer: Answer, events: list[Json]) -> None:
        if not events:
            return
        # Headers wait for the first token, so that a failure in the prompt gets its status.
        if self._streamed is None:
            self._streamed = answer
            await self._send(
                {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
            )
        body = b"".join(map(answer.encoded, events))
        await self._send({"type": "http.response.body", "body": body, "more_body": True})

    async def _finish(self, last_words: bytes) -> None:
        if self._streamed is None:
            whole = Response(last_words, media_type="application/json")
            await whole(self._http.scope, self._http.receive, self._send)
        else:
            await self._send({"type": "http.response.body", "body": last_words})

    async def _fail(self, failure: ApiError) -> None:
        if self._streamed is None:
            whole = failure.response(self._endpoint.answer_type.error_body(failure))
            await whole(self._http.scope, self._http.receive, self._send)
        else:
            await self._finish(self._streamed.encoded(self._streamed.error_event(failure)))

    async def _send(self, message: Message) -> None:
        """A client that has stopped reading is taken to have left."""
        try:
            async with asyncio.timeout(self._services.send_seconds):
                await self._send_unhurried(message)
        except TimeoutError:
            raise ClientDisconnect from None


async def _read_body(http: HttpRequest, take_memory: Callable[[int], None]) -> bytes:
    _require_small(int(http.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            async for chunk in http.stream():
                body += chunk
                _require_small(len(body))
                take_memory(len(chunk))
    except TimeoutError:
        raise ApiError(408, f"The body took over {limits.BODY_SECONDS} s to arrive.") from None
    return bytes(body)


def _require_small(size: int) -> None:
    if size > limits.BODY_BYTES:
        message = f"A request's body may have at most {limits.BODY_BYTES:,} bytes."
        raise ApiError(413, message, code="request_too_large")


async def _while_connected(work: Coroutine[Any, Any, bytes], receive: Receive) -> bytes:
    """Once the body has been read, the only message still to come says that the client left."""
    working, watching = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait((working, watching), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        watching.cancel()
        # A failure's traceback holds this frame, which must not hold the failure in turn.
        del working
