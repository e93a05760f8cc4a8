"""Telling a reply's thinking, text and calls apart while it is being written."""

import json
import secrets
import string
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, Literal, TypeVar

import regex

from saliq.serving.arguments import as_json, properties_of, types_of
from saliq.serving.syntax import ArgumentTags, CallSyntax, Json, ThinkingSyntax

Kind = Literal["thinking", "text", "call"]
T = TypeVar("T")
# A part of the parser, which yields whenever it needs more text.
Reading = Generator[None, None, T]

# Mistral's templates refuse ids of any other length.
CALL_ID_LENGTH = 9
_SPACE = r"\s{0,32}"
_NAME = r"(?P<name>[\w.-]{1,128})(?=[^\w.-])"
_OWN_ID = r'\s*,\s*"id"\s*:\s*"[^"]{0,64}"'

_compiled = lru_cache(256)(regex.compile)


@dataclass(frozen=True)
class ReplyForm:
    """What a reply may hold besides text. `tools` maps their names to their parameters."""

    thinking: ThinkingSyntax | None = None
    starts_in_thinking: bool = False
    calls: CallSyntax | None = None
    tools: Mapping[str, Json] = field(default_factory=dict)
    is_json: bool = False


@dataclass(eq=False)
class Block:
    """A stretch of one kind. A call's text is its arguments, in JSON."""

    kind: Kind
    name: str = ""
    call_id: str = ""
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.parts)


@dataclass(frozen=True)
class Delta:
    block: Block
    text: str
    is_first: bool


class ReplyParser:
    """The `blocks` do not depend on how the text is cut up. What is no call stays text."""

    def __init__(self, form: ReplyForm) -> None:
        self.blocks: list[Block] = []
        self.is_thinking = False
        self._form = form
        self._unread, self._is_over = "", False
        self._deltas: list[Delta] = []
        self._reading = self._read()

    def add(self, text: str, is_last: bool) -> list[Delta]:
        self._unread += text
        self._is_over = is_last
        next(self._reading, None)
        deltas, self._deltas = self._deltas, []
        return deltas

    def _read(self) -> Reading[None]:
        form, show = self._form, partial(self._emit, "text")
        if form.thinking is not None:
            yield from self._read_thinking(form.thinking)
        if form.calls is not None and (form.calls.mark is None or form.is_json):
            yield from self._read_calls(form.calls)
        elif form.calls is not None:
            mark = _SPACE + _any_of(form.calls.spellings)
            while (yield from self._pass_until(mark, show)):
                if not (yield from self._read_calls(form.calls)):
                    yield from self._read_irregular_calls()
        while True:
            show(self._cut(len(self._unread)))
            if self._is_over:
                return
            yield

    def _read_thinking(self, syntax: ThinkingSyntax) -> Reading[None]:
        if not (self._form.starts_in_thinking or (yield from self._take(_loose(syntax.opening)))):
            return
        self.is_thinking = True
        yield from self._skip_space()
        closing = _loose(syntax.closing)
        yield from self._pass_until(closing, partial(self._emit, "thinking"))
        yield from self._take(closing)
        self.is_thinking = False
        yield from self._skip_space()

    def _read_calls(self, syntax: CallSyntax) -> Reading[bool]:
        name = _NAME
        if syntax.mark is None:  # Only a tool's name tells such a call from other JSON.
            name = f"(?P<name>{_any_of(self._form.tools)})"
        head = _SPACE + name + _loose(syntax.after_name) + ("" if syntax.tags else r"\s*(?=\{)")
        opening = _any_of(syntax.spellings) + _loose(syntax.opening.removeprefix(syntax.mark or ""))
        found = yield from self._take(_SPACE + opening + head)
        if found is None:
            return False
        while found is not None:
            self._begin_call(found["name"])
            if syntax.quote is not None:
                yield from self._read_quoted(regex.escape(syntax.quote))
            elif syntax.tags is None:
                yield from self._read_json()
                yield from self._take(_OWN_ID)
            else:
                yield from self._read_tagged(syntax.tags, self._form.tools.get(found["name"], {}))
            separator = syntax.separator or syntax.closing + syntax.opening
            found = yield from self._take(_loose(separator) + head)
        yield from self._take(_loose(syntax.closing), may_be_cut=True)
        yield from self._skip_space()
        return True

    def _read_json(self) -> Reading[None]:
        depth, is_quoted, is_escaped = 0, False, False
        while True:
            for at, character in enumerate(self._unread):
                if is_escaped:
                    is_escaped = False
                elif character == '"':
                    is_quoted = not is_quoted
                elif is_quoted:
                    is_escaped = character == "\\"
                elif character in "{}":
                    depth += 1 if character == "{" else -1
                    if not depth:
                        self._emit("call", self._cut(at + 1))
                        return
            self._emit("call", self._cut(len(self._unread)))
            if self._is_over:
                return
            yield

    def _read_quoted(self, quote: str) -> Reading[None]:
        write, depth = partial(self._emit, "call"), 0
        word = r"(?P<word>[^<{}\[\],:]{1,256})(?:(?P<colon>:)|(?=[<}\],{\[]))"
        while found := (yield from self._take(rf"(?P<quote>{quote})|{word}|[{{}}\[\],:]")):
            if found["quote"]:
                write('"')
                yield from self._pass_until(quote, lambda text: write(_escaped(text)))
                if (yield from self._take(quote)):
                    write('"')
            elif found["colon"]:
                write(json.dumps(found["word"].strip(), ensure_ascii=False) + ": ")
            elif found["word"]:
                write(as_json(found["word"], set()) if found["word"].strip() else "")
            else:
                write(", " if found[0] == "," else found[0])
                depth += (found[0] == "{") - (found[0] == "}")
                if not depth:
                    return

    def _read_tagged(self, tags: ArgumentTags, parameters: Json) -> Reading[None]:
        write = partial(self._emit, "call")
        # Space around a value is part of it, but for what the template itself puts there.
        start, end = tags.before_value.rstrip(), tags.after_value.lstrip()
        key = _loose(tags.before_key) + r"(?P<key>[^<>\n]{1,256}?)" + _loose(start)
        padding = tags.before_value.removeprefix(start)
        ending = f"(?:{regex.escape(tags.after_value.removesuffix(end))})?{regex.escape(end)}"
        write("{")
        comma = ""
        while found := (yield from self._take(key)):
            write(f"{comma}{json.dumps(found['key'], ensure_ascii=False)}: ")
            comma = ", "
            yield from self._take(regex.escape(padding))
            types = types_of(properties_of(parameters).get(found["key"]), parameters)
            held: list[str] = []
            if types == {"string"}:
                write('"')
                yield from self._pass_until(ending, lambda text: write(_escaped(text)))
            else:
                yield from self._pass_until(ending, held.append)
            if not (yield from self._take(ending)):
                return  # The reply was cut short, and its arguments must not look whole.
            write('"' if types == {"string"} else as_json("".join(held), types))
        if not (self._is_over and _compiled(key).match(self._unread, partial=True)):
            write("}")

    def _read_irregular_calls(self) -> Reading[None]:
        """Such as JSON with its keys in another order. This waits for the end of the reply."""
        while not self._is_over:
            yield
        text = self._cut(len(self._unread))
        calls, at = [], 0
        try:
            while (at := text.find("{", at)) >= 0:
                call, at = json.JSONDecoder().raw_decode(text, at)
                calls.append((call.get("name"), call.get("arguments", call.get("parameters", {}))))
        except (ValueError, RecursionError):
            calls = []
        if not calls or not all(str(n) in self._form.tools and type(a) is dict for n, a in calls):
            self._emit("text", text)
            return
        for name, arguments in calls:
            self._begin_call(str(name))
            self._emit("call", json.dumps(arguments, ensure_ascii=False))

    def _take(self, pattern: str, may_be_cut: bool = False) -> Reading[Any]:
        """Reads past `pattern` if it comes next, and returns the match."""
        while found := _compiled(pattern).match(self._unread, partial=True):
            if not found.partial or (self._is_over and may_be_cut):
                self._cut(found.end())
                return found
            if self._is_over:
                break
            yield
        return None

    def _pass_until(self, pattern: str, show: Callable[[str], object]) -> Reading[bool]:
        """Shows all that is before `pattern`. Returns whether that came."""
        while True:
            found = _compiled(pattern).search(self._unread, partial=not self._is_over)
            show(self._cut(found.start() if found else len(self._unread)))
            if found and not found.partial:
                return True
            if self._is_over:
                return False
            yield

    def _skip_space(self) -> Reading[None]:
        self._unread = self._unread.lstrip()
        while not (self._unread or self._is_over):
            yield
            self._unread = self._unread.lstrip()

    def _cut(self, length: int) -> str:
        text, self._unread = self._unread[:length], self._unread[length:]
        return text

    def _begin_call(self, name: str) -> None:
        letters = string.ascii_letters + string.digits
        call_id = "".join(secrets.choice(letters) for _ in range(CALL_ID_LENGTH))
        self.blocks.append(Block("call", name, call_id))
        self._deltas.append(Delta(self.blocks[-1], "", is_first=True))

    def _emit(self, kind: Kind, text: str) -> None:
        if not text:
            return
        is_first = not self.blocks or self.blocks[-1].kind != kind
        if is_first:
            self.blocks.append(Block(kind))
        self.blocks[-1].parts.append(text)
        self._deltas.append(Delta(self.blocks[-1], text, is_first))


@lru_cache(256)
def _loose(literal: str) -> str:
    """A pattern for it that takes any space before its words and signs."""
    return "".join(_SPACE + regex.escape(one) for one in regex.findall(r"<[^<>]+>|\w+|\S", literal))


def _any_of(texts: Iterable[str]) -> str:
    return f"(?:{'|'.join(map(regex.escape, texts))})"


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
