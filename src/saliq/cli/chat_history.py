"""A chat's history, kept within the context."""

import bisect
from dataclasses import dataclass, replace

from saliq.core.errors import SettingsError
from saliq.engine.core import CHARACTERS_A_TOKEN
from saliq.engine.prompt import Prompter
from saliq.engine.request import Request
from saliq.engine.sampling import SamplingParams
from saliq.runtime.loading import SavedModel
from saliq.vision.prompts import Message, Part, Prompt, ReplyFilter

_USUAL_REPLY_TOKENS = 512


@dataclass(frozen=True)
class ChatTurn:
    """`forgotten` of the oldest exchanges had to make room for this one."""

    question: Message
    request: Request
    forgotten: int
    reply_filter: ReplyFilter


class ChatHistory:
    """`ask` gives the request to run, and `record` takes its outcome."""

    def __init__(
        self, saved: SavedModel, sampling: SamplingParams, context: int, system: str | None = None
    ) -> None:
        self.prompter = Prompter(saved.root, saved.trust_remote_code)
        if not self.prompter.has_chat_template:
            raise SettingsError(
                f"{saved.name} has no chat template. `saliq generate` lets it continue a text."
            )
        self.context = context
        self.attachments: list[Part] = []
        self._saved, self._sampling = saved, sampling
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._exchanges: list[tuple[Message, Message]] = []
        # A template that refuses the system prompt, or has no room after it, fails here and now.
        shortest = self._encode({"role": "user", "content": "?"}, 0)
        self._require_fit(shortest, "The chat template" if system is None else "--system")

    def reset(self) -> None:
        self.attachments, self._exchanges = [], []

    def ask(self, text: str) -> ChatTurn:
        """A message that is refused leaves the history as it was, and drops its attachments."""
        parts, self.attachments = self.attachments, []
        if len(text) > self.context * CHARACTERS_A_TOKEN:
            raise SettingsError(
                f"{len(text):,} characters do not fit the context of {self.context:,} tokens."
            )
        question = {"role": "user", "content": [*parts, text] if parts else text}
        forgotten, prompt = self._fitted(question)
        self._require_fit(prompt, "The message")
        self._saved.require_tokens(prompt.ids)
        sampling = self._sampling
        if sampling.seed is not None:
            sampling = replace(sampling, seed=(sampling.seed + len(self._exchanges)) % (1 << 64))
        request = Request(prompt.ids, sampling, self.context, prompt.extras)
        return ChatTurn(question, request, forgotten, prompt.reply_filter)

    def record(self, turn: ChatTurn, reply: str | None) -> None:
        """`reply` is `None` if it never began."""
        del self._exchanges[: turn.forgotten]
        if reply is not None:
            self._exchanges.append((turn.question, {"role": "assistant", "content": reply}))

    def _fitted(self, question: Message) -> tuple[int, Prompt]:
        prompt = self._encode(question, 0)
        reserved = min(self._sampling.max_new_tokens or _USUAL_REPLY_TOKENS, self.context // 4)
        if len(prompt.ids) + reserved <= self.context:
            return 0, prompt

        # What is left must be read anew, so free enough for many turns.
        def frees_half(forgotten: int) -> bool:
            return len(self._encode(question, forgotten).ids) <= self.context // 2

        forgotten = bisect.bisect_left(range(len(self._exchanges)), True, key=frees_half)
        return forgotten, self._encode(question, forgotten)

    def _encode(self, question: Message, forgotten: int) -> Prompt:
        history = [message for exchange in self._exchanges[forgotten:] for message in exchange]
        return self.prompter.encode([*self._opening, *history, question])

    def _require_fit(self, prompt: Prompt, subject: str) -> None:
        if len(prompt.ids) >= self.context:
            raise SettingsError(
                f"{subject} is too long: with it the prompt has {len(prompt.ids):,} tokens, and "
                f"the context of {self.context:,} must hold the reply too."
            )
