import re

import pytest

from saliq.formats.registry import FORMATS
from saliq.schemes.integer import IntegerScheme


@pytest.mark.parametrize(
    ("stored", "run"),
    [
        ("model.layers.1.mlp", "model.layers.1.mlp"),
        ("model.language_model.layers.1.mlp", "language_model.model.layers.1.mlp"),
        ("model.text_model.layers.1.mlp", "model.text_model.layers.1.mlp"),
        ("model.visual.blocks.1.mlp", "visual.blocks.1.mlp"),
        ("model.layers.1.mlp.shared_experts", "model.layers.1.mlp.shared_experts"),
    ],
)
def test_a_layer_that_vllm_fuses_is_a_target_by_that_name_too(stored, run):
    wide = [f"{stored}.{name}" for name in ("gate_proj", "up_proj")]
    named = dict.fromkeys(wide, IntegerScheme().at(8))
    packed = [*wide, f"{stored}.down_proj"]
    entry = FORMATS["compressed-tensors"].make_entry(IntegerScheme(), packed, [], named)
    usual, targets = (group["targets"] for group in entry["config_groups"].values())
    patterns = [target[3:] for target in targets if target.startswith("re:")]

    def is_target(name):
        return name in targets or any(re.match(pattern, name) for pattern in patterns)

    assert usual == ["Linear"] and is_target(f"{run}.gate_up_proj")
    others = (
        packed[-1],
        f"{run.replace('1', '11')}.gate_up_proj",
        "encoder.layers.1.mlp.gate_up_proj",
    )
    assert not any(map(is_target, others))
    assert all(re.match(pattern, wide[1]) and "experts" not in pattern for pattern in patterns)
