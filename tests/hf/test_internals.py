"""Each private name of transformers that running a model needs is still there, and still used."""

import inspect

import pytest
import torch
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module
from tiny import tiny_model, tiny_tokenizer

from saliq.hf import caches, generation, internals

IDS = torch.tensor([[9, 8, 7]])


@pytest.fixture
def model():
    return tiny_model()


def test_a_tokenizer_is_spared_its_wrappers_unless_they_do_something():
    tokenizer = tiny_tokenizer()
    tokens = [0, *tokenizer.encode("Hello , you")]
    assert internals.plain_decoder(tokenizer).func == tokenizer.backend_tokenizer.decode
    assert internals.plain_decoder(tokenizer)(tokens) == "Hello , you"

    class Shouting(type(tokenizer)):
        def _decode(self, *args, **kwargs):
            return super()._decode(*args, **kwargs).upper()

    tokenizer.__class__ = Shouting
    assert internals.plain_decoder(tokenizer)(tokens) == "HELLO , YOU"


def test_the_preparations_of_generate_lead_to_a_next_token(model):
    _, inputs, rules = generation.prepare(model, [9, 8, 7], {}, {"repetition_penalty": 2.0})
    assert rules.prompt.equal(IDS) and len(rules.processors) == 1
    outputs = model(**model.prepare_inputs_for_generation(IDS, **inputs))
    assert generation.inputs_after(model, outputs, inputs)["position_ids"][0, -1] == 3
    assert generation.without_pixels({"pixel_values": 1, "other": 2}) == {"other": 2}


def test_a_cache_of_the_callers_is_marked(model):
    cache = transformers.DynamicCache()
    assert not generation.is_callers_cache(cache)
    [name] = [name for name, one in model(IDS).items() if isinstance(one, transformers.Cache)]
    model.generate(IDS, max_new_tokens=1, **{name: cache})
    assert generation.is_callers_cache(cache)


def test_recurrent_states_are_found():
    hybrid = tiny_model("mamba2", num_heads=8, head_dim=16, n_groups=1, state_size=8, chunk_size=8)
    [cache] = [one for one in hybrid(IDS).values() if isinstance(one, transformers.Cache)]
    assert caches.is_plain(cache)
    assert len(caches.states_of(cache.layers)) == len(caches.STATES) * len(cache.layers)


def test_attention_is_read_and_set(model):
    assert internals.has_attention_interface(model)
    internals.set_attention(model.config, "another")
    assert internals.attention_of(model.config) == "another"


def test_only_a_users_hooks_count(model):
    model(IDS, output_hidden_states=True)
    assert not internals.have_hooks(list(model.modules()))
    model.lm_head.register_forward_pre_hook(lambda *_: None)
    assert internals.have_hooks(list(model.modules()))


def test_accelerates_hook_is_found_and_follows_a_change_of_class():
    module, hook = torch.nn.ReLU(), ModelHook()
    add_hook_to_module(module, hook)
    module.__class__ = torch.nn.Identity
    internals.rebind_dispatched_forward(module)
    assert internals.dispatch_hooks(module) == [hook]
    assert module(torch.tensor(-1.0)) == -1


def test_what_loading_reads(model, tmp_path):
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    with internals.keeping_weight_conversions(loaded):
        assert internals.arguments_left_in_place(loaded)
    internals.ignore_unexpected_keys(loaded, "qweight")
    assert internals.free_memory_by_device()["cpu"] > 0
    source = inspect.getsource(transformers.modeling_utils)
    assert "self._keys_to_ignore_on_load_unexpected" in source
    assert "= get_hf_quantizer(" in source
