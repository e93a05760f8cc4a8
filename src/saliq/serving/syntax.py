"""How a model writes its thinking and its calls of tools, as its chat template shows.

The template is given made-up replies, and what it puts around their words is the syntax.
"""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import astuple, dataclass, replace
from itertools import takewhile
from typing import Any

from saliq.core.errors import SettingsError
from saliq.engine.prompt import Prompter
from saliq.vision.prompts import render

Json = dict[str, Any]

# Templates read a reply's thinking under one of these names.
THINKING_KEYS = ("reasoning_content", "reasoning", "thinking")
# For templates that drop the thinking from every reply, and so never show its marks.
_USUAL_THINKING = (
    ("<think>", "</think>"),
    ("<|channel>thought", "<channel|>"),
    ("[THINK]", "[/THINK]"),
)
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_TAG_OR_CHARACTER = re.compile(f"{_TAG.pattern}|.", re.DOTALL)

_NAME, _OTHER_NAME, _ID, _OTHER_ID = "zqfirst", "zqsecond", "zqcall001", "zqcall002"
_CONTENT, _THOUGHT = "zqcontent", "zqthought"
_ARGUMENTS = {"zqkeya": "zqvaluea", "zqkeyb": "zqvalueb"}
_QUESTION = {"role": "user", "content": "Hello"}
_ANSWER = {"role": "assistant", "content": _CONTENT}
# Templates write a call's id into the history, but it is the server that makes it up.
_WRITTEN_ID = re.compile(rf'(,\s*"id":\s*"({_ID}|{_OTHER_ID})"|\[\w+\]({_ID}|{_OTHER_ID}))')


@dataclass(frozen=True)
class ThinkingSyntax:
    opening: str
    closing: str


@dataclass(frozen=True)
class ArgumentTags:
    """An argument is `before_key KEY before_value VALUE after_value`. Strings have no quotes."""

    before_key: str
    before_value: str
    after_value: str


@dataclass(frozen=True)
class CallSyntax:
    """Calls are `opening NAME after_name ARGUMENTS (separator NAME after_name ARGUMENTS)* closing`.

    Arguments are a JSON object, unless there are `tags`, or a `quote` that is put around strings
    as they are, in an object whose keys are bare. With no `separator`, a reply has one call.
    """

    opening: str
    after_name: str
    closing: str
    separator: str | None = None
    tags: ArgumentTags | None = None
    quote: str | None = None
    is_in_template: bool = True

    @property
    def mark(self) -> str | None:
        """What sets calls off from text. Without one, they can only begin a reply."""
        found = _TAG.match(self.opening)
        return found[0] if found else None

    @property
    def spellings(self) -> list[str]:
        """Of the mark. A model that was only told of it may leave out its bars."""
        if self.mark is None:
            return []
        return [self.mark] if self.is_in_template else [self.mark, self.mark.replace("|", "")]

    @property
    def literals(self) -> list[str]:
        tags = astuple(self.tags) if self.tags else ()
        optional = filter(None, (self.separator, self.quote, *tags))
        return [self.opening, self.after_name, self.closing, *optional]

    def spelled(self, calls: Sequence[Json]) -> str:
        """For a template that cannot write calls itself."""
        each = (
            call["name"] + self.after_name + json.dumps(call["arguments"], ensure_ascii=False)
            for call in calls
        )
        return self.opening + (self.separator or "").join(each) + self.closing


def thinking_syntax(prompter: Prompter) -> ThinkingSyntax | None:
    reply = _rendered(prompter, [_QUESTION, _ANSWER | dict.fromkeys(THINKING_KEYS, _THOUGHT)])
    history = _rendered(prompter, [_QUESTION, _ANSWER, _QUESTION])
    prompt = _rendered(prompter, [_QUESTION], add_generation_prompt=True)
    reply = reply.removeprefix(_common_start(_common_start(history, prompt), reply))
    around = _around(reply, [_THOUGHT, _CONTENT])
    if around and all(_TAG.match(one.strip()) for one in around[:2]):
        return ThinkingSyntax(around[0].strip(), around[1].strip())
    known = str(prompter.chat_template) + "".join(prompter.tokenizer.get_added_vocab())
    return next((ThinkingSyntax(*pair) for pair in _USUAL_THINKING if pair[1] in known), None)


def call_syntax(prompter: Prompter, ends: Collection[str]) -> CallSyntax | None:
    """`ends` are the tokens that end a reply. `None` if no syntax could be worked out."""
    tools = [_tool(_NAME), _tool(_OTHER_NAME)]
    plain = _rendered(prompter, [_QUESTION, _ANSWER], tools=tools)
    if _NAME not in plain:
        return None
    before, _, after = plain.partition(_CONTENT)

    def written(*calls: Json) -> str:
        turn = {"role": "assistant", "content": "", "tool_calls": list(calls)}
        text = _rendered(prompter, [_QUESTION, turn], tools=tools)
        text = text.removeprefix(_common_start(before, text))
        text = text.removesuffix(_common_end(after, text))
        for end in ends:
            text = text.partition(end)[0]
        return _WRITTEN_ID.sub("", text).strip()

    first, second = _call(_NAME, _ID, _ARGUMENTS), _call(_OTHER_NAME, _OTHER_ID, _ARGUMENTS)
    one = written(first)
    if _NAME not in one:
        return _described_syntax(prompter, before)
    syntax = _json_syntax(one) or _quoted_syntax(one) or _tagged_syntax(one)
    if syntax is None or _ID in one or not syntax.opening.startswith(("<", "[", "{")):
        return None
    # Tags must be the same around every kind of value, or they are part of a string's spelling.
    numbers = _call(_NAME, _ID, _ARGUMENTS | {"zqkeya": 12345})
    if syntax.tags and written(numbers) != one.replace("zqvaluea", "12345"):
        return None
    two, head = written(first, second), one.removesuffix(syntax.closing)
    if not (two.startswith(head) and _OTHER_NAME in two):
        return syntax
    return replace(syntax, separator=two[len(head) : two.index(_OTHER_NAME)])


def _json_syntax(call: str) -> CallSyntax | None:
    arguments = re.search(r'\{\s*"zqkeya":\s*"zqvaluea",\s*"zqkeyb":\s*"zqvalueb"\s*\}', call)
    around = _around(call, [_NAME, arguments[0]]) if arguments else None
    return CallSyntax(around[0], around[1], around[2]) if around else None


def _quoted_syntax(call: str) -> CallSyntax | None:
    found = re.search(rf"\{{zqkeya:({_TAG.pattern})zqvaluea\1,zqkeyb:\1zqvalueb\1\}}", call)
    if found is None or (around := _around(call, [_NAME, found[0]])) is None:
        return None
    return CallSyntax(around[0], around[1], around[2], quote=found[1])


def _tagged_syntax(call: str) -> CallSyntax | None:
    around = _around(call, [_NAME, *(word for pair in _ARGUMENTS.items() for word in pair)])
    if around is None:
        return None
    opening, to_first_key, before_value, to_second_key, _, rest = around
    before_key = _common_end(to_first_key, to_second_key)
    after_value = to_second_key.removesuffix(before_key)
    if not (before_key.strip() and _TAG.search(after_value) and rest.startswith(after_value)):
        return None
    tags = ArgumentTags(before_key, before_value, after_value)
    after_name = to_first_key.removesuffix(before_key)
    return CallSyntax(opening, after_name, rest.removeprefix(after_value), tags=tags)


def _described_syntax(prompter: Prompter, prompt: str) -> CallSyntax | None:
    """Some templates write no calls, and only tell the model to put a token before a JSON list."""
    usual = _rendered(prompter, [_QUESTION, _ANSWER])
    added = prompter.tokenizer.get_added_vocab()
    told = re.search(rf"({_TAG.pattern})[^.<\n]*JSON (list|array)", prompt)
    if told is None or told[1] not in added or told[1] in usual:
        return None
    opening = told[1] + '[{"name": "'
    return CallSyntax(opening, '", "arguments": ', "}]", '}, {"name": "', is_in_template=False)


def _rendered(prompter: Prompter, turns: list[Json], **options: Any) -> str:
    """Empty if the template refuses."""
    if isinstance(prompter.chat_template, str):
        options["chat_template"] = prompter.chat_template
    try:
        return render(prompter.tokenizer, turns, {"add_generation_prompt": False} | options)
    except SettingsError:
        return ""


def _tool(name: str) -> Json:
    properties = {key: {"type": "string", "description": "Text."} for key in _ARGUMENTS}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": function}


def _call(name: str, call_id: str, arguments: Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _around(text: str, words: Sequence[str]) -> list[str] | None:
    """What is before, between and after `words`, if `text` has each once, and in this order."""
    if any(text.count(word) != 1 for word in words):
        return None
    found = re.fullmatch("(.*)".join(["", *map(re.escape, words), ""]), text, re.DOTALL)
    return list(found.groups()) if found else None


def _common_start(first: str, second: str) -> str:
    return "".join(_common(_TAG_OR_CHARACTER.findall(first), _TAG_OR_CHARACTER.findall(second)))


def _common_end(first: str, second: str) -> str:
    backwards = (_TAG_OR_CHARACTER.findall(text)[::-1] for text in (first, second))
    return "".join(reversed(_common(*backwards)))


def _common(first: list[str], second: list[str]) -> list[str]:
    pairs = zip(first, second, strict=False)
    return [one for one, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
