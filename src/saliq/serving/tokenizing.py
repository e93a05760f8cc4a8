"""The tokenizer's own routes, in the shapes that vLLM gives them."""

from pydantic import Field

from saliq.serving import limits
from saliq.serving.errors import ApiError
from saliq.serving.prompts import Prompts
from saliq.serving.schemas import ChatRequest, Message, Token
from saliq.serving.syntax import Json
from saliq.serving.validation import ApiObject


class _Tokenize(ChatRequest):
    messages: list[Message] = Field([], max_length=limits.MESSAGES)
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class _Detokenize(ApiObject):
    model: str | None = None
    tokens: list[Token] = Field(fail_fast=True)


def tokenize(prompts: Prompts, body: bytes) -> Json:
    request = _Tokenize.parse(body)
    prompts.require_name(request.model)
    if (request.prompt is None) != bool(request.messages):
        raise ApiError(400, "Send either `prompt` or `messages`.", "prompt")
    if request.prompt is None:
        tokens = prompts.encode_chat(request).ids
    elif request.prompt and request.add_special_tokens:
        tokens = prompts.encode_plain(request.prompt)
    else:
        prompts.require_short(len(request.prompt), "prompt")
        tokens = prompts.tokenizer.encode(
            request.prompt, add_special_tokens=request.add_special_tokens, verbose=False
        )
    names = prompts.tokenizer.convert_ids_to_tokens(tokens) if request.return_token_strs else None
    return {
        "count": len(tokens),
        "max_model_len": prompts.context,
        "tokens": tokens,
        "token_strs": names,
    }


def detokenize(prompts: Prompts, body: bytes) -> Json:
    request = _Detokenize.parse(body)
    prompts.require_name(request.model)
    return {"prompt": prompts.as_text(request.tokens, "tokens")}


def tokenizer_info(prompts: Prompts, _: bytes) -> Json:
    names = ("bos_token", "eos_token", "pad_token", "chat_template")
    return {name: getattr(prompts.tokenizer, name) for name in names}
