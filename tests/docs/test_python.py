"""docs/python.md has every public function, with the signature that the code has."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs/python.md").read_text("utf-8")
BLOCKS = "".join(re.findall(r"^```text\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE))
SIGNATURES = dict(re.findall(r"^(saliq[\w.]+)(\(.*?\))$", BLOCKS, re.DOTALL | re.MULTILINE))


def without_annotations(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_signature_is_the_functions(name):
    shown = " ".join(SIGNATURES[name].split()).replace('"', "'")
    assert shown == without_annotations(pkgutil.resolve_name(name))


@pytest.mark.parametrize(
    "package", ["saliq", "saliq.evaluation", "saliq.kernels", "saliq.transformers"]
)
def test_every_public_name_is_there(package):
    module = pkgutil.resolve_name(package)
    for name in module.__all__:
        if inspect.isfunction(getattr(module, name)):
            assert {f"{package}.{name}", f"saliq.{name}"} & SIGNATURES.keys(), name
        else:
            assert re.search(rf"[`.]{name}`", PAGE), name
