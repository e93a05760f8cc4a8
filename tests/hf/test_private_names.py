"""Only `saliq.hf` uses transformers' private names and inner modules, and each is still there."""

import ast
import pkgutil
import re
from functools import cache
from pathlib import Path

import accelerate
import pytest
import torch
import transformers
from tiny import tiny_model
from transformers.quantizers import HfQuantizer

import saliq

SOURCE = Path(saliq.__file__).parents[1]
INSIDE = sorted((SOURCE / "saliq" / "hf").rglob("*.py"))
OUTSIDE = sorted({*(SOURCE / "saliq").rglob("*.py"), *(SOURCE / "awq").rglob("*.py")} - {*INSIDE})
# What transformers exports for the code of models and for its users, beside its top level.
PUBLIC = {
    "transformers.modeling_outputs": {"CausalLMOutputWithPast"},
    "transformers.pytorch_utils": {"Conv1D"},
    "transformers.utils": {
        "GENERATION_CONFIG_NAME",
        "ModelOutput",
        "cached_file",
        "is_torchvision_available",
    },
    "transformers.video_utils": {"VideoMetadata"},
}
KEYS_OF_CONFIG_FILES = {"_name_or_path", "_from_model_config", "_is_quantized"}
PRIVATE = re.compile(r"\b_[a-z]\w+")


@cache
def nodes(file):
    return list(ast.walk(ast.parse(file.read_bytes())))


def inner_imports(file):
    """Each module below transformers' top level, with the name taken from it, if any."""
    for node in nodes(file):
        if isinstance(node, ast.Import):
            found = [(alias.name, None) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            found = [(node.module or "", alias.name) for alias in node.names]
        else:
            continue
        for module, name in found:
            is_submodule = module == "transformers" and is_module_of_transformers(name)
            if module.startswith("transformers.") or is_submodule:
                yield module, name


def is_module_of_transformers(name):
    place = Path(transformers.__file__).with_name(name or "no-name")
    return place.is_dir() or place.with_suffix(".py").is_file()


def private_names(file):
    """Attributes of other objects than `self`, and strings, as `getattr` takes them."""
    for node in nodes(file):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") not in ("self", "cls"):
            name = node.attr
        elif isinstance(node, ast.Constant):
            name = str(node.value)
        else:
            continue
        if PRIVATE.fullmatch(name):
            yield name


@pytest.fixture(scope="module")
def owners():
    model = tiny_model("mixtral")
    return {
        "model": model,
        "config": model.config,
        "experts": model.model.layers[0].mlp.experts,
        "auto class": transformers.AutoModelForCausalLM,
        "quantizer": HfQuantizer,
    }


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        ("model", "_get_dtype_plan"),
        ("model", "_init_weights"),
        ("model", "_keep_in_fp32_modules"),
        ("model", "_keys_to_ignore_on_load_missing"),
        ("model", "_keys_to_ignore_on_load_unexpected"),
        ("config", "_decode_special_floats"),
        ("experts", "_apply_gate"),
        ("auto class", "_model_mapping"),
        ("quantizer", "_convert_model_for_quantization"),
        ("quantizer", "_process_model_before_weight_loading"),
        ("quantizer", "_process_model_after_weight_loading"),
    ],
)
def test_what_reading_a_model_calls_or_overrides_exists(owners, owner, name):
    assert hasattr(owners[owner], name)


def test_every_inner_module_has_what_is_imported_from_it():
    imports = {found for file in INSIDE for found in inner_imports(file)}
    assert ("transformers.core_model_loading", "rename_source_key") in imports
    for module, name in imports:
        assert pkgutil.resolve_name(f"{module}.{name}" if name else module) is not None


def test_every_private_name_is_in_the_libraries_source():
    root = Path(transformers.__file__).parent
    files = [*root.glob("*.py"), Path(accelerate.__file__).with_name("hooks.py")]
    for folder in ("generation", "integrations", "models/auto", "quantizers", "utils"):
        files += (root / folder).glob("*.py")
    known = {name for file in files for name in PRIVATE.findall(file.read_text("utf-8"))}
    known.update(dir(torch.nn.Module()))
    known.update(
        node.name for file in INSIDE for node in nodes(file) if isinstance(node, ast.FunctionDef)
    )
    used = {name for file in INSIDE for name in private_names(file)}
    assert "_apply_gate" in used
    assert {name for name in used - known if not name.startswith("_saliq")} == set()


def test_no_other_package_imports_an_inner_module():
    found = [
        f"{file.relative_to(SOURCE)}: {module} {name}"
        for file in OUTSIDE
        for module, name in inner_imports(file)
        if name not in PUBLIC.get(module, ())
    ]
    assert found == []


def test_no_other_package_uses_a_private_name(owners):
    theirs = {name for owner in owners.values() for name in dir(owner)}
    theirs -= {*dir(torch.nn.Module()), *KEYS_OF_CONFIG_FILES}
    found = [
        f"{file.relative_to(SOURCE)}: {name}"
        for file in OUTSIDE
        for name in private_names(file)
        if name in theirs
    ]
    assert found == []
