"""What the answers of all the APIs share: collecting the engine's outputs, and counting them."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

from saliq.engine.request import TokenOutput
from saliq.serving.errors import ApiError
from saliq.serving.parsing import Delta, ReplyParser
from saliq.serving.prompts import Job
from saliq.serving.syntax import Json

_COMPACT = json.JSONEncoder(separators=(",", ":"))


class Answer(ABC):
    """To one request, whole or as events. `spell` gives a token's bytes."""

    id_prefix: ClassVar[str]
    end_of_stream: ClassVar[bytes] = b""

    def __init__(self, job: Job, name: str, spell: Callable[[int], bytes]) -> None:
        self._job, self._name, self._spell = job, name, spell
        self._id, self._created = self.id_prefix + uuid.uuid4().hex, int(time.time())
        self._outputs: list[list[TokenOutput]] = [[] for _ in job.choices]
        self._parsers = [ReplyParser(job.form) for _ in job.choices]
        self._thinking_tokens = 0

    @property
    def is_complete(self) -> bool:
        return all(outputs and outputs[-1].reply for outputs in self._outputs)

    def add(self, index: int, outputs: list[TokenOutput]) -> list[Json]:
        """Returns the events to send, if the answer is streamed."""
        if len(outputs) > 1 and (outputs[0].logprobs or not self._outputs[index]):
            return [event for output in outputs for event in self.add(index, [output])]
        self._outputs[index] += outputs
        parser, deltas = self._parsers[index], list[Delta]()
        for output in outputs:
            was_thinking = parser.is_thinking
            deltas += parser.add(output.text, is_last=output.reply is not None)
            self._thinking_tokens += was_thinking or parser.is_thinking
        return self._events(index, deltas) if self._job.request.stream else []

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def _events(self, index: int, deltas: list[Delta]) -> list[Json]: ...

    @staticmethod
    def error_body(error: ApiError) -> Json:
        return error.body()

    def error_event(self, error: ApiError) -> Json:
        return self.error_body(error)

    @staticmethod
    def encoded(event: Json) -> bytes:
        name = f"event: {event['type']}\n" if "type" in event else ""
        return f"{name}data: {_COMPACT.encode(event)}\n\n".encode()

    @property
    def _prompt_tokens(self) -> int:
        return sum(len(one.prompt) for one in self._job.prompts)

    @property
    def _cached_tokens(self) -> int:
        return sum(one.reused for one in self._job.prompts)

    @property
    def _written_tokens(self) -> int:
        return sum(map(len, self._outputs))

    def _is_cut_short(self, index: int) -> bool:
        reply = self._outputs[index][-1].reply
        return reply is not None and reply.ended_by in ("limit", "context")

    def _has_calls(self, index: int) -> bool:
        return any(block.kind == "call" for block in self._parsers[index].blocks)
