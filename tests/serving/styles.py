"""Chat templates in the styles of well-known models, and what such models would write."""

import json
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass

from runtime.checkpoints import save_packed
from serving.servers import serving
from tiny import tiny_tokenizer

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer"},
        "hours": {"type": "array", "items": {"type": "integer"}},
        "metric": {"type": "boolean"},
    },
    "required": ["city"],
}
# Whatever a model with random weights writes under this, it soon ends.
SWITCH = {
    "type": "object",
    "properties": {
        "room": {"$ref": "#/$defs/room"},
        "level": {"type": "integer", "minimum": 1, "maximum": 9},
        "on": {"type": "boolean"},
    },
    "required": ["room", "level", "on"],
    "additionalProperties": False,
    "$defs": {"room": {"enum": ["hall", "café"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "switch", "parameters": SWITCH}},
]
CALLS = [
    ("weather", {"city": ' 12 "Zü}rich\\\n', "days": 3, "hours": [1, 2], "metric": True}),
    ("weather", {"city": "75001"}),
]

_TOOL_LIST = "{% for tool in tools or [] %}[tool] {{ tool.function.name }}\n{% endfor %}"


def _template(reply, prompt="", result="{{ m.content }}"):
    return (
        _TOOL_LIST + "{% for m in messages %}[{{ m.role }}] "
        "{% if m.role == 'assistant' %}" + reply + "<|endoftext|>"
        "{% elif m.role == 'tool' %}" + result + "{% else %}{{ m.content }}{% endif %}"
        "{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}[assistant] " + prompt + "{% endif %}"
    )


def _object(name, arguments, key="arguments"):
    return json.dumps({"name": name, key: arguments}, ensure_ascii=False)


def _tagged(name, arguments):
    values = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"


@dataclass(frozen=True)
class Style:
    template: str
    written: Callable[[list], str] | None = None
    added: tuple[str, ...] = ()
    special: tuple[str, ...] = ()
    is_parallel: bool = True

    def save_tokenizer(self, folder):
        tokenizer = tiny_tokenizer()
        tokenizer.add_tokens(list(self.added))
        tokenizer.add_tokens(list(self.special), special_tokens=True)
        tokenizer.chat_template = self.template
        tokenizer.save_pretrained(folder)


HERMES = Style(
    _template(
        "{% if loop.last %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
        "{{ m.content }}{% for c in m.tool_calls or [] %}"
        "{% if m.content or not loop.first %}{{ '\\n' }}{% endif %}"
        '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": '
        "{{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}",
        "{% if enable_thinking is false %}<think>\n\n</think>\n\n"
        "{% elif reasoning_effort == 'high' %}<think>\n{% endif %}",
    ),
    lambda calls: "\n".join(f"<tool_call>\n{_object(*call)}\n</tool_call>" for call in calls),
    added=("<tool_call>", "</tool_call>", "<think>", "</think>"),
)
LLAMA = Style(
    _template(
        "{% if m.tool_calls %}{% if m.tool_calls | length > 1 %}"
        "{{ raise_exception('One call at a time.') }}{% endif %}"
        '{% set f = m.tool_calls[0].function %}{"name": "{{ f.name }}", "parameters": '
        "{{ f.arguments | tojson }}}{% else %}{{ m.content }}{% endif %}"
    ),
    lambda calls: _object(*calls[0], key="parameters"),
    is_parallel=False,
)
MISTRAL = Style(
    _template(
        "{% if m.tool_calls %}[TOOL_CALLS][{% for c in m.tool_calls %}"
        "{% if c.id | length != 9 %}{{ raise_exception('Ids have nine letters.') }}{% endif %}"
        '{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{% if not loop.last %}, {% endif %}'
        "{% endfor %}]{% else %}{{ m.content }}{% endif %}",
        result="{{ m.tool_call_id }} {{ m.content }}",
    ),
    lambda calls: f"[TOOL_CALLS][{', '.join(_object(*call) for call in calls)}]",
    special=("[TOOL_CALLS]",),
)
CODER = Style(
    _template(
        "{{ m.content }}{% for c in m.tool_calls or [] %}"
        "{{ '\\n' }}<tool_call>\n<function={{ c.function.name }}>\n"
        "{% for key, value in c.function.arguments | items %}<parameter={{ key }}>\n"
        "{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}"
        "</function>\n</tool_call>{% endfor %}"
    ),
    lambda calls: "\n".join(_tagged(*call) for call in calls),
)
GEMMA = Style(
    _template(
        "{{ m.content.split('<channel|>')[-1] }}{% for c in m.tool_calls or [] %}"
        "<|tool_call>call:{{ c.function.name }}{{ '{' }}"
        "{% for key, value in c.function.arguments | items %}{{ key }}:"
        '{% if value is string %}<|"|>{{ value }}<|"|>'
        "{% else %}{{ value | tojson }}{% endif %}{{ '' if loop.last else ',' }}{% endfor %}"
        "}<tool_call|>{% endfor %}"
    ),
    special=("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
)
CALLING = {"hermes": HERMES, "llama": LLAMA, "mistral": MISTRAL, "coder": CODER}


@contextmanager
def serving_in(style, folder):
    save_packed(folder)
    style.save_tokenizer(folder)
    with serving(folder, context=2048) as served:
        # Every pass takes a dictated token, so a prompt must be read in one.
        served.server.engine.scheduler.max_tokens = 2048
        yield served
