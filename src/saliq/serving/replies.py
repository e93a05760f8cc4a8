"""The engine's outputs as OpenAI's chat completions and completions, whole or in chunks."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar

from saliq.engine.request import Reply, Request, TokenOutput
from saliq.engine.sampling import Logprobs, PromptLogprobs
from saliq.serving.answers import Answer
from saliq.serving.parsing import Block, Delta
from saliq.serving.prompts import Job
from saliq.serving.syntax import Json


class _ChoicesAnswer(Answer):
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    end_of_stream = b"data: [DONE]\n\n"

    def whole(self) -> Json:
        choices = [
            self._choice(index, outputs, self._content(index))
            for index, outputs in enumerate(self._outputs)
        ]
        return {**self._head(self.whole_object), "choices": choices, "usage": self._usage()}

    def _events(self, index: int, deltas: list[Delta]) -> list[Json]:
        output = self._outputs[index][-1]
        choices = self._opening(index) if len(self._outputs[index]) == 1 else []
        if deltas or output.logprobs or output.reply:
            choices.append(self._choice(index, [output], self._new_content(index, deltas)))
        options = self._job.request.stream_options
        counts_usage = options is not None and options.include_usage
        head = self._head(self.chunk_object) | ({"usage": None} if counts_usage else {})
        chunks = [{**head, "choices": [choice]} for choice in choices]
        if counts_usage and self.is_complete:
            chunks.append({**head, "choices": [], "usage": self._usage()})
        return chunks

    def _head(self, kind: str) -> Json:
        return {"id": self._id, "created": self._created, "model": self._name, "object": kind}

    def _choice(self, index: int, outputs: Sequence[TokenOutput], content: Json) -> Json:
        reply = outputs[-1].reply
        # The end token is no part of the text.
        shown = outputs[:-1] if reply and reply.ended_by == "model" else outputs
        return {
            "index": index,
            **content,
            "logprobs": None if outputs[0].logprobs is None else self._logprobs(index, shown),
            "finish_reason": reply and self._finish_reason(index),
        }

    def _finish_reason(self, index: int) -> str:
        if self._is_cut_short(index):
            return "length"
        return "tool_calls" if self._has_calls(index) else "stop"

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._written_tokens,
            "total_tokens": self._prompt_tokens + self._written_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self._thinking_tokens},
        }

    def _token_name(self, token: int) -> str:
        spelled = self._spell(token)
        try:
            return spelled.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)

    def _prompt_logprobs(self, prompt: Request) -> Json:
        """As vLLM has them: by token, for each position but the first."""
        count = self._job.request.prompt_logprobs
        if count is None:
            return {}

        def entry(token: int, logprob: float, rank: int) -> Json:
            return {"logprob": logprob, "rank": rank, "decoded_token": self._token_name(token)}

        def position(token: int, found: PromptLogprobs) -> Json:
            ranked = enumerate(found.likeliest[:count], start=1)
            others = {str(one): entry(one, logprob, rank) for rank, (one, logprob) in ranked}
            return {str(token): entry(token, found.chosen, found.rank)} | others

        positions = map(position, prompt.prompt[1:], prompt.prompt_logprobs or ())
        return {"prompt_logprobs": [None, *positions]}

    @abstractmethod
    def _opening(self, index: int) -> list[Json]: ...

    @abstractmethod
    def _content(self, index: int) -> Json: ...

    @abstractmethod
    def _new_content(self, index: int, deltas: list[Delta]) -> Json: ...

    @abstractmethod
    def _logprobs(self, index: int, outputs: Sequence[TokenOutput]) -> Json: ...


class ChatAnswer(_ChoicesAnswer):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def whole(self) -> Json:
        return super().whole() | self._prompt_logprobs(self._job.prompts[0])

    def _opening(self, index: int) -> list[Json]:
        delta = {"role": "assistant", "content": ""}
        return [{"index": index, "delta": delta, "logprobs": None, "finish_reason": None}]

    def _content(self, index: int) -> Json:
        blocks = self._parsers[index].blocks
        text = "".join(block.text for block in blocks if block.kind == "text")
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if thought := "".join(block.text for block in blocks if block.kind == "thinking"):
            message["reasoning_content"] = thought
        if calls := [_call(block, block.text) for block in blocks if block.kind == "call"]:
            message |= {"content": text or None, "tool_calls": calls}
        return {"message": message}

    def _new_content(self, index: int, deltas: list[Delta]) -> Json:
        found: Json = {"content": "".join(one.text for one in deltas if one.block.kind == "text")}
        if thought := "".join(one.text for one in deltas if one.block.kind == "thinking"):
            found["reasoning_content"] = thought
        calls: dict[Block, Json] = {}
        for delta in deltas:
            if delta.block.kind != "call":
                continue
            if delta.block not in calls:
                start = (
                    _call(delta.block, "") if delta.is_first else {"function": {"arguments": ""}}
                )
                calls[delta.block] = {"index": self._call_index(index, delta.block), **start}
            calls[delta.block]["function"]["arguments"] += delta.text
        if calls:
            found["tool_calls"] = list(calls.values())
        return {"delta": found}

    def _call_index(self, index: int, call: Block) -> int:
        return [block for block in self._parsers[index].blocks if block.kind == "call"].index(call)

    def _logprobs(self, index: int, outputs: Sequence[TokenOutput]) -> Json:
        content = [
            self._entry(output.token, output.logprobs.chosen)
            | {"top_logprobs": [self._entry(*other) for other in output.logprobs.likeliest]}
            for output in outputs
            if output.logprobs
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        name = self._token_name(token)
        return {"token": name, "logprob": logprob, "bytes": list(self._spell(token))}


def _call(block: Block, arguments: str) -> Json:
    function = {"name": block.name, "arguments": arguments}
    return {"id": block.call_id, "type": "function", "function": function}


class CompletionAnswer(_ChoicesAnswer):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, job: Job, name: str, spell: Callable[[int], bytes]) -> None:
        super().__init__(job, name, spell)
        self._offsets = [0] * len(job.choices)
        self._is_echo_alone = job.request.max_tokens == 0

    def add(self, index: int, outputs: list[TokenOutput]) -> list[Json]:
        if self._is_echo_alone:
            outputs = [replace(outputs[0], text="", reply=Reply((), "limit"))]
        return super().add(index, outputs)

    @property
    def _written_tokens(self) -> int:
        return 0 if self._is_echo_alone else super()._written_tokens

    def _opening(self, index: int) -> list[Json]:
        if not self._job.echoes:
            return []
        is_scored = self._job.request.alternatives is not None
        logprobs = self._listed(index, self._echoed(index)) if is_scored else None
        text = self._job.echoes[index // self._job.request.n]
        return [{"index": index, "text": text, "logprobs": logprobs, "finish_reason": None}]

    def _content(self, index: int) -> Json:
        prompt = index // self._job.request.n
        echo = self._job.echoes[prompt] if self._job.echoes else ""
        text = echo + "".join(output.text for output in self._outputs[index])
        return {"text": text} | self._prompt_logprobs(self._job.prompts[prompt])

    def _new_content(self, index: int, deltas: list[Delta]) -> Json:
        return {"text": "".join(delta.text for delta in deltas)}

    def _logprobs(self, index: int, outputs: Sequence[TokenOutput]) -> Json:
        if self._job.echoes and not self._job.request.stream:
            # Those who score a prompt drop the last token unseen, even if it ended the reply.
            echoed, outputs = self._echoed(index), self._outputs[index]
        else:
            echoed = []
        written = [] if self._is_echo_alone else [(one.token, one.logprobs) for one in outputs]
        return self._listed(index, echoed + written)

    def _echoed(self, index: int) -> list[tuple[int, Logprobs | None]]:
        prompt = self._job.prompts[index // self._job.request.n]
        return list(zip(prompt.prompt, [None, *(prompt.prompt_logprobs or ())], strict=True))

    def _listed(self, index: int, tokens: list[tuple[int, Logprobs | None]]) -> Json:
        found: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, logprobs in tokens:
            found["tokens"].append(self._token_name(token))
            found["token_logprobs"].append(logprobs and logprobs.chosen)
            found["top_logprobs"].append(logprobs and self._likeliest(token, logprobs))
            found["text_offset"].append(self._offsets[index])
            # Every byte but those that continue a character starts one.
            self._offsets[index] += sum(byte >> 6 != 0b10 for byte in self._spell(token))
        return found

    def _likeliest(self, token: int, logprobs: Logprobs) -> dict[str, float]:
        listed = [*logprobs.likeliest[: self._job.request.alternatives], (token, logprobs.chosen)]
        return {self._token_name(one): value for one, value in listed}
