"""Each private name of PyTorch that saliq uses is still there, and does what it is used for."""

import ast
import functools
import re
import sys
from pathlib import Path

import pytest
import torch

from saliq.core import torch_compat

SOURCE = Path(torch_compat.__file__)
ONLY_WITH_CUDA = "torch._C._cuda_getCurrentRawStream"


def dotted_names(file):
    nodes = ast.walk(ast.parse(file.read_text("utf-8")))
    return {ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)}


def test_each_name_under_torch_exists():
    names = {name for name in dotted_names(SOURCE) if name.startswith("torch.")}
    assert ONLY_WITH_CUDA in names
    for name in names - {ONLY_WITH_CUDA}:
        assert functools.reduce(getattr, name.split(".")[1:], torch) is not None


@pytest.mark.gpu
def test_the_handle_is_the_current_streams():
    with torch.cuda.stream(side := torch.cuda.Stream()):
        assert torch_compat.current_stream_handle(side.device_index) == side.cuda_stream


@pytest.mark.skipif(sys.platform != "linux", reason="other builds have other threads")
def test_kernels_can_share_pytorchs_threads():
    assert torch_compat.openmp_parallel()


def test_what_tensors_are_asked():
    tensor = torch.zeros(2)
    torch_compat.foreach_copy([tensor], [torch.ones(2)])
    assert torch_compat.version_of(tensor) == 1
    assert torch_compat.storage_class(tensor) is torch.FloatStorage
    assert torch_compat.is_in_place(torch.ops.aten.add_.Tensor)
    assert not torch_compat.is_observed(tensor)
    assert torch_compat.is_observed(tensor.requires_grad_())


def test_a_wrapper_has_its_shape():
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_):
            raise NotImplementedError

    assert torch_compat.wrapper_tensor(Wrapper, (2, 3), torch.half, "cpu").shape == (2, 3)


def test_what_modules_are_asked():
    class Special(torch.nn.Linear):
        pass

    layer, moves = Special(2, 2), []
    layer.register_buffer("extra", torch.ones(1), persistent=False)
    torch_compat.become(layer, torch.nn.Linear, ["extra"])
    assert type(layer) is torch.nn.Linear and "extra" in layer.state_dict()
    assert not (torch_compat.is_compiled(layer) or torch_compat.forward_hooks([layer]))
    layer.register_forward_pre_hook(print)
    layer.register_forward_hook(repr)
    assert torch_compat.forward_hooks([layer]) == [print, repr]
    torch_compat.add_state_dict_hook(layer, lambda *_: {"another": 1})
    assert layer.state_dict() == {"another": 1}
    setattr(layer, torch_compat.MOVE_METHOD, moves.append)
    layer.half()
    assert len(moves) == 1


def private_names(file, attributes):
    """Paths under `torch` with a private part, and uses of the private `attributes`."""
    names = dotted_names(file)
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
    for name in names:
        owner, _, last = name.rpartition(".")
        is_under_torch = re.match(r"(torch|Tensor|nn)(\.\w+)*\._[^_]", name)
        if is_under_torch or (last in attributes and owner != "self"):
            yield name


def test_no_other_file_uses_a_private_name():
    used = {name.rpartition(".")[2] for name in dotted_names(SOURCE)}
    attributes = {name for name in used if re.match("_[^_]", name)} - {"_buffers"}
    assert {"torch._int_mm", "tensor._version"} <= set(private_names(SOURCE, attributes))
    packages = SOURCE.parents[2]
    files = {*packages.glob("saliq/**/*.py"), *packages.glob("awq/**/*.py")} - {SOURCE}
    found = [f"{file}: {name}" for file in files for name in private_names(file, attributes)]
    assert not found
