"""Holding a reply to a JSON schema or to calls of tools, with llguidance."""

import json
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Self

import llguidance.hf
import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from torch import Tensor

from saliq.serving import limits
from saliq.serving.arguments import alternatives, listed_values, properties_of, types_of
from saliq.serving.errors import ApiError
from saliq.serving.parsing import ReplyForm
from saliq.serving.syntax import CallSyntax, Json

# With no space, a model that would begin a new line closes the object instead. With any amount,
# one that wants to say something else writes space for ever.
_SPACING = {"whitespace_pattern": r" |\n[ \t]{0,24}"}
_LENIENCE = {"lenient": True, "coerce_one_of": True}
_STRING_KEYWORDS = {"pattern", "format", "minLength", "maxLength"}
_TERMINALS = (
    "TEXT: /(?s:.*)/",
    r"SPACE: /[ \n]{1,2}/",
    r"KEY: /[^<>\n]{1,256}/",
    r"BARE_KEY: /[^<{}\[\],:\n]{1,256}:/",
    r"LITERAL: /-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?|true|false|null/",
)
_REASON_CHARACTERS = 300
_TRIAL = (
    "import sys; from llguidance import LLMatcher, LLTokenizer; "
    "LLMatcher(LLTokenizer('byte'), sys.stdin.read(), log_level=0).compute_bitmask()"
)


@dataclass(frozen=True)
class AllowedCall:
    """With no `parameters`, any will do. Unless it `is_strict`, unknown keywords are skipped."""

    name: str
    parameters: Json | None
    is_strict: bool


@dataclass(frozen=True)
class Demands:
    """What may follow the thinking: `calls`, or else JSON by `schema`, or else any text."""

    schema: Json | None
    calls: Sequence[AllowedCall] = ()
    must_call: bool = False
    is_parallel: bool = True


class GrammarConstraint:
    """The next mask is made in `advance`, while a GPU that runs ahead is at its next pass."""

    def __init__(self, matcher: LLMatcher, param: str) -> None:
        self._matcher, self._param = matcher, param
        self._mask = self._next_mask()

    def copy(self) -> Self:
        return type(self)(self._matcher.deep_copy(), self._param)

    def forbidden(self, vocabulary: int) -> Tensor:
        bits = np.unpackbits(np.frombuffer(self._mask, np.uint8), None, vocabulary, "little")
        return torch.from_numpy(bits == 0)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._mask = self._next_mask()

    def _next_mask(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0][:_REASON_CHARACTERS]
            reason = re.sub(r"^at \d+\(\d+\): ", "", reason)
            if reason.startswith("NoExtension"):
                reason = "nothing fits it."
            raise _refusal(self._param, reason)
        return mask


class Grammars:
    """`ends` are the tokens that end a reply."""

    def __init__(self, tokenizer: Any, vocabulary: int, ends: Sequence[int]) -> None:
        self._tokenizer, self._vocabulary, self._ends = tokenizer, vocabulary, list(ends)

    def constraint(self, form: ReplyForm, demands: Demands) -> GrammarConstraint:
        lark, param = _Lark(self._special_tokens), "tools" if demands.calls else "response_format"
        grammar = lark.grammar(form, demands)
        _try_elsewhere(lark.schemas_alone(), param)
        terse = LLParserLimits(verbose_errors=False)
        return GrammarConstraint(LLMatcher(self._tokens, grammar, log_level=0, limits=terse), param)

    @cached_property
    def _tokens(self) -> LLTokenizer:
        size = max(self._vocabulary, len(self._tokenizer))
        try:
            return llguidance.hf.from_tokenizer(self._tokenizer, size, self._ends or None)
        except ValueError as error:
            message = f"With this model's tokenizer, replies cannot be held to a schema: {error}"
            raise ApiError(400, message) from None

    @cached_property
    def _special_tokens(self) -> dict[str, int]:
        """In a grammar, no text stands for these."""
        added = self._tokenizer.get_added_vocab()
        return {text: one for text, one in added.items() if self._tokens.is_special_token(one)}


@lru_cache(64)
def _try_elsewhere(grammar: str, param: str) -> None:
    """Some small schemas take very long to compile, and only a process can be stopped at that."""
    command = [sys.executable, "-P", "-c", _TRIAL]
    try:
        subprocess.run(command, input=grammar.encode(), timeout=limits.SCHEMA_SECONDS, check=True)
    except subprocess.TimeoutExpired:
        raise _refusal(param, f"it takes over {limits.SCHEMA_SECONDS} s to compile.") from None


def _refusal(param: str, reason: str) -> ApiError:
    return ApiError(
        400, f"The reply cannot be held to `{param}`: {reason}", param, "invalid_schema"
    )


class _Lark:
    """Writes one grammar. Its methods return expressions, and add the rules that those need."""

    def __init__(self, special_tokens: dict[str, int]) -> None:
        self._special = special_tokens
        longest_first = sorted(special_tokens, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._rules: dict[tuple[str, str], str] = {}

    def grammar(self, form: ReplyForm, demands: Demands) -> str:
        options = []
        if not demands.must_call and demands.schema is not None:
            options.append(self._json(demands.schema, is_strict=True))
        if demands.calls:
            assert form.calls is not None
            options += self._calling(form.calls, demands)
        start = f"({' | '.join(options)})"
        if form.thinking is not None:
            thinking = f"{self._until(form.thinking.closing)} SPACE?"
            if not form.starts_in_thinking:
                thinking = f"({self._literal(form.thinking.opening)} {thinking})?"
            start = f"{thinking} {start}"
        rules = [f"{name}{flags}: {body}" for (body, flags), name in self._rules.items()]
        return "\n".join([f"start: {start}", *rules, *_TERMINALS])

    def schemas_alone(self) -> str:
        """A grammar of the JSON in the last one, which needs no particular tokenizer."""
        rules = {name: body for (body, _), name in self._rules.items() if body.startswith("%json")}
        start = " | ".join(['""', *rules])
        return "\n".join([f"start: {start}", *(f"{name}: {body}" for name, body in rules.items())])

    def _calling(self, syntax: CallSyntax, demands: Demands) -> list[str]:
        each = (
            f"{self._literal(call.name + syntax.after_name)} {self._arguments(call, syntax)}"
            for call in demands.calls
        )
        calls = call = self._rule(" | ".join(each))
        if demands.is_parallel and syntax.separator is not None:
            calls += f" ({self._literal(syntax.separator)} {call})*"
        calls += f" {self._literal(syntax.closing)}"
        at_once = f"{self._literal(syntax.opening)} {calls}"
        if demands.must_call or demands.schema is not None:
            return [at_once]
        if syntax.mark is None:
            first = f"\\x{ord(syntax.opening[0]):02x}"
            return [at_once, rf"/\s*[^\s{first}](?s:.*)/"]
        rest = self._literal(syntax.opening.removeprefix(syntax.mark))
        # The parser takes a mark that is spelled out for its special token, so this must too.
        spelled = " | ".join(json.dumps(one, ensure_ascii=False) for one in syntax.spellings)
        text = self._rule(f"TEXT ({spelled})", "[lazy]")
        return [f"({text} | {self._until(syntax.mark)}) {rest} {calls}", "TEXT?"]

    def _arguments(self, call: AllowedCall, syntax: CallSyntax) -> str:
        if syntax.quote is not None:
            return self._quoted_arguments(call, syntax.quote)
        if (tags := syntax.tags) is None:
            return self._json({"type": "object"} | (call.parameters or {}), call.is_strict)
        if call.parameters is None:
            key = f"{self._literal(tags.before_key)} KEY {self._literal(tags.before_value)}"
            return f"({key} {self._until(tags.after_value)})*"
        required, arguments = call.parameters.get("required"), []
        for key, schema in properties_of(call.parameters).items():
            start = self._literal(tags.before_key + key + tags.before_value)
            argument = f"({start} {self._tagged_value(schema, call, tags.after_value)})"
            is_required = isinstance(required, list) and key in required
            arguments.append(argument if is_required else f"{argument}?")
        return " ".join(arguments)

    def _quoted_arguments(self, call: AllowedCall, quote: str) -> str:
        """Any object in this notation, to which no schema is applied."""
        if call.is_strict:
            message = "This model's arguments are not JSON, so a schema cannot be enforced."
            raise ApiError(400, f"{message} Leave out `strict`.", "tools")
        text = f"{self._literal(quote)} {self._until(quote)}"
        self._rules[f'{text} | LITERAL | object | "[" (value ("," value)*)? "]"', ""] = "value"
        self._rules['"{" (BARE_KEY value ("," BARE_KEY value)*)? "}"', ""] = "object"
        return "object"

    def _tagged_value(self, schema: Any, call: AllowedCall, end: str) -> str:
        root, options = call.parameters or {}, []
        definitions = {name: root[name] for name in ("$defs", "definitions") if name in root}
        for one in alternatives(schema, root):
            types = types_of(one, root)
            if (values := listed_values(one)) is not None:
                spelled = (v if isinstance(v, str) else json.dumps(v) for v in values)
                options += [self._literal(value + end) for value in spelled]
            elif types and "string" not in types:
                value = self._json(one | definitions, call.is_strict)
                options.append(f"{value} {self._literal(end)}")
            elif call.is_strict and (keywords := sorted(_STRING_KEYWORDS & one.keys())):
                message = f"This model writes strings without quotes, so `{keywords[0]}` cannot"
                raise ApiError(400, f"{message} be enforced. Leave out `strict`.", "tools")
            else:
                options.append(self._until(end))
        return f"({' | '.join(options) or self._until(end)})"

    def _json(self, schema: Json, is_strict: bool) -> str:
        options = _SPACING if is_strict else _SPACING | _LENIENCE
        return self._rule(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def _until(self, end: str) -> str:
        """Any text, and then `end`."""
        first, *rest = filter(None, self._splitter.split(end.lstrip()))
        if first in self._special:
            return f"TEXT? {self._literal(end.lstrip())}"
        text = self._rule(f"TEXT {self._literal(first)}", "[lazy]")
        return f"{text} {self._literal(''.join(rest))}"

    def _literal(self, text: str) -> str:
        return " ".join(
            f"<[{self._special[part]}]>"
            if part in self._special
            else json.dumps(part, ensure_ascii=False)
            for part in self._splitter.split(text)
            if part
        )

    def _rule(self, body: str, flags: str = "") -> str:
        return self._rules.setdefault((body, flags), f"rule_{len(self._rules)}")
