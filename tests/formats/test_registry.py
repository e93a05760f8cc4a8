from typing import get_args

import pytest

from saliq.formats.names import FormatName
from saliq.formats.quant_config import parse_entry
from saliq.formats.registry import FORMATS
from saliq.schemes.integer import IntegerScheme

PACKED = ["model.layers.0.mlp.down_proj", "model.layers.1.mlp.down_proj"]
FLOATS = ["model.layers.0.self_attn.o_proj", "model.layers.1.self_attn.o_proj"]


def test_the_command_line_lists_every_format():
    assert get_args(FormatName) == tuple(FORMATS)


@pytest.mark.parametrize(
    "name", [name for name, format in FORMATS.items() if format.has_entry and not format.runner]
)
def test_a_format_reads_its_own_entry(name):
    format = FORMATS[name]
    declared = parse_entry(
        format.make_entry(IntegerScheme(4, 64, True), PACKED, FLOATS, {}), "the entry"
    )
    assert (declared.format, declared.group_size, list(declared.widths)) == (format, 64, [4])
    assert format.floats_in_transformers(declared, PACKED + FLOATS) == set(FLOATS)
    if format.vllm.loads:
        assert format.floats_in_vllm(declared, PACKED + FLOATS, PACKED) == set(FLOATS)
