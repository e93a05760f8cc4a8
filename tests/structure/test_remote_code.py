"""Models that bring their own code, and do things as no model in transformers does."""

import pytest
from runs import config_of, tensors_in
from toy_model import CODE, save_toy

import saliq
from census.checks import quantize_and_check
from census.specimens import random_text


def checked(tmp_path, oddity):
    model = save_toy(source := tmp_path / "source", oddity=oddity)
    return quantize_and_check(model, source, tmp_path / "out", trust_remote_code=True).report


def producers(report):
    return {layer["name"]: layer["scaled_through"] for layer in report["layers"]}


def test_code_runs_only_on_opt_in_and_is_copied(tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    save_toy(source)
    calib = random_text(2, seed=0).tolist()
    code = (source / "toy.py").read_text()
    (source / "toy.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n{code}")
    with pytest.raises(saliq.ModelError, match="--trust-remote-code"):
        saliq.quantize(source, out, calib=calib)
    assert not (tmp_path / "ran").exists() and not out.exists()

    saliq.quantize(source, out, calib=calib, trust_remote_code=True, progress=False)
    assert (tmp_path / "ran").exists()
    for file in CODE.glob("*.py"):
        assert (out / file.name).read_bytes() == (source / file.name).read_bytes()
    with pytest.raises(saliq.ModelError, match="--trust-remote-code"):
        saliq.load(out)


@pytest.mark.parametrize("oddity", [None, "unnamed embeddings", "embeddings as head"])
def test_groups_are_found_under_any_names(tmp_path, oddity):
    found = producers(checked(tmp_path, oddity))
    expected = dict.fromkeys(("ask", "label", "tell"), "first") | {"merge": "tell"}
    expected |= {"think.a": "second", "think.b": "second", "think.c": "think.b"}
    assert found == {
        f"stage_{block}.{name}": f"stage_{block}.{producer}"
        for block in range(2)
        for name, producer in expected.items()
    }


def test_values_that_a_later_block_reads_are_not_scaled(tmp_path):
    """Within the first block, that fold holds."""
    found = producers(checked(tmp_path, "shared values"))
    assert found["stage_0.merge"] is None
    assert found["stage_0.think.c"] == "stage_0.think.b"


def test_a_linear_that_no_packed_layer_can_replace_is_declared(tmp_path):
    name = "stage_1.label"
    assert "reads its weight directly" in checked(tmp_path, "direct read")["float_layers"][name]
    assert name in config_of(tmp_path / "out")["quantization_config"]["modules_to_not_convert"]
    assert f"{name}.qweight" not in tensors_in(tmp_path / "out")


def test_a_bare_matrix_is_reported_and_kept(tmp_path):
    """It is no module, so no loader would replace it, and the config need not name it."""
    name = "stage_1.twist"
    assert "not a linear layer" in checked(tmp_path, "bare matrix")["float_layers"][name]
    written = tensors_in(tmp_path / "out")
    assert f"{name}.qweight" not in written
    assert written[name].equal(tensors_in(tmp_path / "source")[name])


def test_blocks_that_run_twice_are_refused(tmp_path):
    with pytest.raises(saliq.ModelError, match="runs stage_0 2 times"):
        checked(tmp_path, "loop")
    assert not (tmp_path / "out").exists()
