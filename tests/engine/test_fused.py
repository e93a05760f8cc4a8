"""The fast path gives what the model's own code gives, or stands aside."""

import copy
import gc
import inspect
import logging
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import transformers
from engine.runs import (
    assert_a_crowd_matches_single_runs,
    assert_as_generated,
    assert_turns_match_single_runs,
    greedy,
    random_prompt,
    run,
)
from pictures import picture
from runs import quantize
from runtime.checkpoints import save_packed
from tiny import RECURRENT, remembering, save_tiny, tiny_model, tiny_tokenizer
from tiny_vlm import save_tiny_vlm

import saliq
from saliq.core import native
from saliq.engine.core import Engine
from saliq.engine.generation import speed_up
from saliq.engine.prompt import Prompter
from saliq.engine.request import Request
from saliq.engine.runners.fused import fast_path, obstacle_to_speed, path
from saliq.engine.sampling import SamplingParams
from saliq.hf.caches import states_of
from saliq.kernels import exact, fused_ops
from saliq.runtime.loading import SavedModel

WINDOWS = {"sliding_window": 8, "head_dim": 16}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
DYNAMIC_ROPE = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0}
CONVOLVING = {"layer_types": ["conv", "full_attention"]}
LATENT = {
    **{"kv_lora_rank": 32, "q_lora_rank": 32, "num_key_value_heads": 4, "first_k_dense_replace": 2},
    **{"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 24},
}
SHARING = WINDOWS | {
    "layer_types": 2 * ALTERNATING["layer_types"],
    **{"num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 32},
    **{"vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 16},
}
BLOCK, ATTENTION, MLP, NORM = "FusedBlock", "FusedAttention", "FusedMlp", "FusedNorm"
DELTA = "FusedDeltaRule"
EVERYTHING = {BLOCK, ATTENTION, MLP, NORM}


@pytest.fixture
def packed(tmp_path, device):
    """Its keys and values are a panel wide, so they can be merged with the queries."""
    save_packed(tmp_path, tiny_model("qwen2", hidden_size=128))
    return saliq.load(tmp_path, "float32", device)


def sped_up(family, device, **options):
    model = remembering(tiny_model(family, **options)).to(device)
    model.generation_config.suppress_tokens = [0]
    speed_up(model)
    return model


def padded(model, *lengths):
    rows = [[0] * (max(lengths) - length) + random_prompt(length) for length in lengths]
    ids = torch.tensor(rows, device=model.device)
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def generated(model, **options):
    torch.manual_seed(0)
    usual = {"max_new_tokens": 6, "suppress_tokens": [0], "output_logits": True}
    return model.generate(**usual | options, return_dict_in_generate=True)


def assert_as_without(model, **options):
    expected = generated(model, **copy.deepcopy(options), disable_compile=True)
    found = generated(model, **options)
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, atol=3e-4, rtol=0)
    return found


def assert_same_tokens(model, **options):
    """With no cache to return, the engine reads the prompts too, and rows end on their own."""
    options = {"max_new_tokens": 6} | options
    torch.manual_seed(0)
    found = model.generate(**options)
    torch.manual_seed(0)
    assert torch.equal(found, model.generate(**options, disable_compile=True))
    return found


@pytest.mark.parametrize(
    ("family", "options", "fused"),
    [
        ("llama", {}, EVERYTHING),
        ("qwen3", {"head_dim": 32}, EVERYTHING),
        ("mistral", WINDOWS, EVERYTHING),
        ("phi3", {"partial_rotary_factor": 0.5}, {ATTENTION, MLP, NORM}),
        ("gemma2", WINDOWS | {"attn_logit_softcapping": 0.5}, {ATTENTION, MLP, NORM}),
        ("gemma3_text", WINDOWS | ALTERNATING, {ATTENTION, MLP, NORM}),
        ("granite", {"residual_multiplier": 0.999}, {ATTENTION, MLP, NORM}),
        ("smollm3", {"no_rope_layers": [1, 0]}, EVERYTHING),
        ("qwen3_moe", EXPERTS, {BLOCK, ATTENTION, NORM}),
        ("olmo", {"clip_qkv": 50.0}, {MLP}),  # No sample would reach this clamp.
        ("cohere", {}, {MLP}),  # Its norm subtracts the mean, and it rotates neighbouring channels.
        ("gpt2", {}, set()),
        ("gpt_oss", WINDOWS | {"num_local_experts": 4}, {NORM}),  # It has sinks.
        ("gemma4_text", SHARING, {MLP, NORM}),  # Its last layers read earlier ones' keys.
        ("deepseek_v3", LATENT, {MLP, NORM}),
        ("lfm2", CONVOLVING, {NORM}),
        ("qwen3_5_text", RECURRENT, EVERYTHING | {DELTA}),
        ("qwen3_next", RECURRENT | {"mlp_only_layers": [0, 1, 2]}, EVERYTHING | {DELTA}),
        ("qwen3_5_moe_text", RECURRENT | EXPERTS, EVERYTHING | {DELTA}),
    ],
)
def test_families(device, passes, family, options, fused):
    model = sped_up(family, device, **options)
    assert obstacle_to_speed(model) is None
    assert set(fast_path(model).fused) - {"FloatLinear", "FusedRouter"} == fused
    passes.clear()
    assert_as_without(model, **padded(model, 3, 11, 7))
    assert passes[:5] == [3] * 5
    passes.clear()
    assert_same_tokens(model, **padded(model, 3, 11, 7))
    assert passes == [21] * (options != CONVOLVING) + [3] * 5


def assert_long_sequences_match_single_runs(engine, model):
    """A page ends at 256 tokens, in a step and in a prompt. A GPU splits a context past 512."""
    first = greedy(random_prompt(199), 45, 1024)
    requests = [first, greedy(random_prompt(200), 60, 1024), greedy(random_prompt(508), 8, 1024)]
    written = run(engine, dict.fromkeys(requests, 0))
    prompt = first.prompt + [output.token for output in written[first]] + random_prompt(18)
    second = greedy(prompt, 3, 1024)
    for request, outputs in (written | run(engine, {second: 0})).items():
        assert_as_generated(model, request, outputs)
    return second.reused


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {}), ("gemma2", WINDOWS), ("lfm2", CONVOLVING), ("qwen3_5_text", RECURRENT)],
)
def test_the_engine(device, family, options, runs_ahead):
    model = sped_up(family, device, **options, max_position_embeddings=1024)
    crowded = Engine(model, tiny_tokenizer(), 4)
    alone = Engine(model, tiny_tokenizer())
    crowded.runs_ahead = alone.runs_ahead = runs_ahead
    assert crowded.runner.fast_path.has_graphs == (device == "cuda")
    assert_a_crowd_matches_single_runs(crowded, model)
    assert min(assert_turns_match_single_runs(alone, model)) > 25
    # One with opaque states goes back to a copy from before the end of the prompt.
    assert assert_long_sequences_match_single_runs(crowded, model) == (
        183 if family == "lfm2" else 243
    )


@pytest.mark.gpu
def test_full_passes_of_prompts_beside_replies_are_graphs():
    model = sped_up("llama", "cuda", max_position_embeddings=4096)
    engine = Engine(model, tiny_tokenizer(), 8)
    path = engine.runner.fast_path
    path.warm_up(8, engine.scheduler.max_tokens, is_fp8=False)
    slots = path._runner._slots
    (full,) = (slot for shape, slot in slots.items() if shape.rows == 2048 and slot.captured)
    replays, (graph, logits) = [], full.captured
    full.captured = (
        SimpleNamespace(replay=lambda: replays.append(graph.replay()), pool=graph.pool),
        logits,
    )
    requests = [greedy(random_prompt(length), 6, 4096) for length in (40, 2500, 700, 1900, 1300)]
    for request, outputs in run(engine, dict.fromkeys(requests, 0)).items():
        assert_as_generated(model, request, outputs)
    assert len(replays) == 3


def test_packed_latent_attention_caches_only_its_latents(tmp_path, device):
    save_packed(tmp_path, tiny_model("deepseek_v3", **LATENT))
    model = saliq.load(tmp_path, "float32", device)
    model.generation_config.suppress_tokens = [0]
    assert fast_path(model).layout.token_elements == 2 * (32 + 8)
    with exact():
        assert_a_crowd_matches_single_runs(Engine(model, tiny_tokenizer(), 4), model)
        assert assert_turns_match_single_runs(Engine(model, tiny_tokenizer()), model) == (27, 46)


@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("qwen3_5_text", RECURRENT)])
def test_running_ahead_changes_no_draw(device, passes, family, options):
    """A low top-p rejects most draws, so passes ahead are often taken back."""
    model, replies = sped_up(family, device, **options), []
    for runs_ahead in False, True:
        settings = [{"top_p": 0.2}, {"top_k": 3, "frequency_penalty": 1}, {"top_p": 0.2}]
        requests = [
            Request(
                random_prompt(3 + seed),
                SamplingParams(9 + seed, 1, seed=seed, **{"top_k": 0} | own),
                99,
            )
            for seed, own in enumerate(settings)
        ]
        crowded = Engine(model, tiny_tokenizer(), 4)
        crowded.runs_ahead = runs_ahead
        passes.clear()
        written = run(crowded, dict.fromkeys(requests, 0))
        assert passes[0] == 3 + 4 + 5
        replies.append([outputs[-1].reply for outputs in written.values()])
    assert replies[0] == replies[1]
    assert len(passes) > 11


def test_a_pass_ahead_past_the_end_leaves_no_trace(packed):
    inputs = padded(packed, 5)
    end = generated(packed, **inputs).sequences[0, -2].item()
    found = assert_as_without(packed, **inputs, eos_token_id=end)
    assert path.cache_in(found)[1].get_seq_length() == found.sequences.shape[1] - 1 < 10


@pytest.mark.parametrize(
    ("family", "options", "obstacle"),
    [
        ("bloom", {}, "interface"),
        ("llama4_text", {"attention_chunk_size": 64, "intermediate_size_mlp": 64}, "chunks"),
        ("doge", {}, "of its own"),
    ],
)
def test_other_models_say_why_once(device, caplog, family, options, obstacle):
    model = sped_up(family, device, **options)
    with caplog.at_level(logging.INFO, "saliq"):
        assert_as_without(model, **padded(model, 5))
        for _ in range(2):
            assert Engine(model, tiny_tokenizer()).runner.fast_path is None
    [notice] = [one.message for one in caplog.records if one.name.startswith("saliq")]
    assert obstacle in notice


@pytest.mark.parametrize("change", [lambda _: None, lambda positions: 2 * positions])
def test_positions_of_a_models_own_are_respected(change):
    class Peculiar(transformers.LlamaForCausalLM):
        def prepare_inputs_for_generation(self, *args, **kwargs):
            inputs = super().prepare_inputs_for_generation(*args, **kwargs)
            return inputs | {"position_ids": change(inputs["position_ids"])}

    model = tiny_model()
    model.__class__ = Peculiar
    speed_up(model)
    assert_same_tokens(model, **padded(model, 5))
    assert "numbers its positions" in obstacle_to_speed(model)


def test_a_wrong_kernel_is_not_used(device, monkeypatch):
    model = sped_up("llama", device)
    kind = type(fused_ops.fused_ops_for(model.device, model.dtype))
    usual = kind.attend
    monkeypatch.setattr(kind, "attend", lambda *arguments: 1.05 * usual(*arguments))
    assert "other logits" in obstacle_to_speed(model)
    assert_as_without(model, **padded(model, 5))


def test_a_wrong_delta_rule_leaves_those_layers_their_own_code(device, monkeypatch, caplog):
    model = sped_up("qwen3_5_text", device, **RECURRENT)
    kind = type(fused_ops.fused_ops_for(model.device, model.dtype))
    usual = kind.recur
    monkeypatch.setattr(kind, "recur", lambda *arguments: 1.01 * usual(*arguments))
    assert fast_path(model).layout.has_opaque_states
    assert_as_without(model, **padded(model, 5, 9))
    assert caplog.text.count("keep their own, slower code") == 1


@pytest.mark.parametrize("length", [2, 30])
def test_recurrent_states_go_back_into_the_cache_that_is_returned(device, length):
    model = sped_up("qwen3_5_text", device, **RECURRENT)
    inputs = padded(model, length, length - 1) | {"max_new_tokens": length}
    found, expected = (generated(model, **inputs, disable_compile=one) for one in (False, True))
    states = (states_of(path.cache_in(one)[1].layers) for one in (found, expected))
    torch.testing.assert_close(*states, atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_packed_hybrid_has_its_states_in_pages(tmp_path, device, dtype):
    source = remembering(tiny_model("qwen3_5_text", **RECURRENT | {"linear_value_head_dim": 32}))
    quantize(save_tiny(tmp_path / "source", model=source), tmp_path / "out", effort="rtn")
    assert fast_path(saliq.load(tmp_path / "out", dtype, device)).fused[DELTA] == 2


def test_without_a_compiler_there_is_one_notice(tmp_path, monkeypatch, caplog):
    save_packed(tmp_path)
    monkeypatch.setenv("CC", str(tmp_path / "missing"))
    native.load_library.cache_clear()
    saliq.kernels.choice.choose.cache_clear()
    try:
        model = saliq.load(tmp_path, "float32", "cpu")
        assert_as_without(model, **padded(model, 5))
        assert "compiler" in obstacle_to_speed(model)
    finally:
        native.load_library.cache_clear()
        saliq.kernels.choice.choose.cache_clear()
    assert len([one for one in caplog.records if one.name.startswith("saliq")]) == 1


@pytest.mark.gpu
def test_without_triton_there_is_one_notice(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "saliq.kernels.fused_ops.gpu", None)
    model = sped_up("llama", "cuda")
    for _ in range(2):
        assert_as_without(model, **padded(model, 5))
    assert [one.levelname for one in caplog.records if one.name.startswith("saliq")] == ["WARNING"]


@pytest.mark.gpu
def test_a_pass_that_waits_for_the_gpu_has_no_graphs(caplog):
    model = sped_up("llama", "cuda", rope_parameters=DYNAMIC_ROPE)
    assert_as_without(model, **padded(model, 5, 3), do_sample=True)
    assert not fast_path(model).has_graphs
    assert caplog.text.count("waits for the GPU") == 1


def test_forward_generate_twice_and_a_padded_batch(packed, passes):
    alone = padded(packed, 4)
    before = packed(**alone).logits
    fast_path(packed)
    passes.clear()
    first, second = assert_as_without(packed, **alone), assert_as_without(packed, **alone)
    batch = assert_as_without(packed, **padded(packed, 9, 4))
    assert len(passes) in (3 * 5, 3 * 6)  # A GPU runs one pass ahead.
    assert first.sequences.tolist() == second.sequences.tolist() == batch.sequences[1:, 5:].tolist()
    assert torch.equal(packed(**alone).logits, before)


def test_merged_weights_are_held_once(packed):
    state = packed.state_dict()
    fast_path(packed)
    attention, mlp = packed.model.layers[0].self_attn, packed.model.layers[0].mlp
    for layers in (
        (attention.q_proj, attention.k_proj, attention.v_proj),
        (mlp.gate_proj, mlp.up_proj),
    ):
        assert len({one.packed.tensors[0].untyped_storage().data_ptr() for one in layers}) == 1
    torch.testing.assert_close(packed.state_dict(), state, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("options", "is_fast"),
    [
        ({"do_sample": True, "top_p": 0.9, "num_return_sequences": 2}, True),
        ({"do_sample": True, "top_p": 0.6, "top_k": 0, "temperature": 1.5}, True),
        ({"do_sample": True, "top_k": 9, "min_p": 0.5, "typical_p": 0.9}, True),
        ({"repetition_penalty": 1.3, "guidance_scale": 1.5}, True),
        ({"no_repeat_ngram_size": 1, "do_sample": True, "num_return_sequences": 2}, True),
        ({"num_beams": 2}, False),
        ({"prompt_lookup_num_tokens": 2}, False),
        ({"use_cache": False}, False),
        ({"output_hidden_states": True}, False),
        ({"attention_mask": [[1, 0, 1, 1, 1]]}, False),
    ],
)
def test_options_of_generate(packed, passes, options, is_fast):
    if "attention_mask" in options:
        options = {"attention_mask": torch.tensor(options["attention_mask"], device=packed.device)}
    fast_path(packed)
    passes.clear()
    assert_as_without(packed, **padded(packed, 5) | options)
    assert_same_tokens(packed, **padded(packed, 5) | options)
    assert bool(passes) == is_fast
    assert obstacle_to_speed(packed) is None


class Recording:
    def __init__(self):
        self.seen = []

    def put(self, tokens):
        self.seen.append(tokens.tolist())

    def end(self):
        self.seen.append("end")


@pytest.mark.parametrize("do_sample", [False, True])
def test_rows_end_on_their_own_and_are_streamed(device, passes, do_sample):
    model = sped_up("llama", device)
    inputs = padded(model, 3, 9, 5) | {"max_new_tokens": 12, "do_sample": do_sample}
    endless = assert_same_tokens(model, **inputs)
    end = next(token for token in endless[0, 9:].tolist() if token not in endless[1, 9:])
    inputs |= {"eos_token_id": [end, endless[2, -3].item()], "pad_token_id": 7}
    passes.clear()
    assert assert_same_tokens(model, **inputs)[0, -1] == 7
    assert min(passes) < 3
    assert_as_without(model, **inputs)
    streamers = Recording(), Recording()
    for streamer, is_own in zip(streamers, (False, True), strict=True):
        torch.manual_seed(0)
        model.generate(**inputs, streamer=streamer, disable_compile=is_own)
    assert streamers[0].seen == streamers[1].seen


def test_stopping_criteria_scores_and_embeddings(device, passes):
    model, tokenizer = sped_up("llama", device), tiny_tokenizer()
    inputs = padded(model, 3, 9) | {"repetition_penalty": 1.2}
    tokens = assert_same_tokens(model, **inputs)
    passes.clear()

    def has_eleven(ids, scores):
        return torch.full((2,), ids.shape[1] >= 11, device=ids.device)

    criteria = transformers.StoppingCriteriaList([has_eleven])
    assert assert_same_tokens(model, **inputs, stopping_criteria=criteria).shape == (2, 11)
    stops = [tokenizer.decode(token) for token in tokens[:, 10:12].flatten() if 40 < token < 90]
    assert_same_tokens(model, **inputs, stop_strings=stops or "a", tokenizer=tokenizer)
    found, expected = (
        generated(model, **inputs, output_scores=True, disable_compile=one) for one in (False, True)
    )
    torch.testing.assert_close(found.scores, expected.scores, atol=3e-4, rtol=0)
    embeddings = model.get_input_embeddings()(inputs.pop("input_ids"))
    count = len(passes)
    assert assert_same_tokens(model, **inputs, inputs_embeds=embeddings).shape == (2, 6)
    assert len(passes) > count > 5
    with pytest.raises(IndexError):
        model.cpu().generate(torch.tensor([[9, 10**6]]), max_new_tokens=2)


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {}), ("mistral", WINDOWS), ("lfm2", CONVOLVING), ("deepseek_v3", LATENT)],
)
def test_the_cache_can_be_used_again(device, family, options):
    model = sped_up(family, device, **options)
    first = assert_as_without(model, **padded(model, 12))
    name, cache = path.cache_in(first)
    assert type(cache) is transformers.DynamicCache
    ids = torch.cat([first.sequences, first.sequences[:, :3]], 1)
    expected = generated(model, input_ids=ids, disable_compile=True)
    for given in pickle.loads(pickle.dumps(cache)), cache:
        found = generated(model, input_ids=ids, **{name: given})
        torch.testing.assert_close(found.logits, expected.logits, atol=3e-4, rtol=0)


def test_a_cache_that_is_not_returned_grows_too(device):
    model = sped_up("gemma2", device, **WINDOWS)
    inputs = padded(model, 3, 200) | {"max_new_tokens": 60}
    expected = generated(model, **inputs, disable_compile=True).sequences
    assert torch.equal(model.generate(**inputs), expected)
    name, cache = path.cache_in(generated(model, **inputs))[0], transformers.DynamicCache()
    assert torch.equal(model.generate(**inputs, **{name: cache}), expected)
    assert [layer.get_seq_length() for layer in cache.layers] == [259, 259]


@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl"])
def test_pictures(tmp_path, device, passes, family):
    folder = save_tiny_vlm(tmp_path, family)
    model, prompter = SavedModel(folder).load(torch.float32, torch.device(device)), Prompter(folder)
    prompt = prompter.encode([{"role": "user", "content": [picture(), "What is it?"]}])
    assert_as_without(model, **prompt.inputs(model))
    assert passes[-5:] == [1] * 5
    model.generation_config.update(disable_compile=True, suppress_tokens=[0])
    requests = [greedy(prompt.ids, 5, 999, media=prompt.extras), greedy(random_prompt(5), 5)]
    written = run(Engine(model, prompter.tokenizer, 2), dict.fromkeys(requests, 0))
    assert passes[-4:] == [2] * 4
    for request, outputs in written.items():
        assert_as_generated(model, request, outputs)


def test_recurrent_states_are_kept_after_pictures(tmp_path, device):
    folder = save_tiny_vlm(tmp_path, "qwen3_5")
    model, prompter = SavedModel(folder).load(torch.float32, torch.device(device)), Prompter(folder)
    remembering(model).generation_config.update(suppress_tokens=[0])
    engine, reused = Engine(model, prompter.tokenizer, 2), []
    for question in (
        "What is it, and what is it for?",
        "How many are there?",
        "How many are there?",
    ):
        prompt = prompter.encode([{"role": "user", "content": [picture(), question]}])
        request = greedy(prompt.ids, 5, 999, media=prompt.extras)
        assert_as_generated(model, request, run(engine, {request: 0})[request])
        reused.append(request.reused)
    assert reused == [0, prompt.ids.index(model.config.vision_end_token_id), len(prompt.ids) - 1]
    assert_as_without(model, **prompt.inputs(model))


def test_changes_to_the_model_are_followed(packed):
    inputs, layer = padded(packed, 5), packed.model.layers[1]
    packed.lm_head.bfloat16().float()  # A CPU then reads a 16-bit copy.
    changes = [
        lambda: layer.self_attn.v_proj.bias.add_(1),
        lambda: packed.lm_head.weight.data[7].neg_(),
        lambda: layer.input_layernorm.weight.mul_(2),
        lambda: layer.mlp.up_proj.weight.mul_(2),
        lambda: setattr(layer.mlp, "act_fn", torch.nn.ReLU()),
        lambda: layer.mlp.register_forward_hook(lambda _module, _inputs, output: output * 2),
    ]
    logits = assert_as_without(packed, **inputs).logits[0]
    for change in changes:
        with torch.no_grad():
            change()
        before, logits = logits, assert_as_without(packed, **inputs).logits[0]
        assert not torch.allclose(before, logits)


def test_a_copy_is_its_own_and_a_deleted_model_is_freed(device):
    model = sped_up("llama", device)
    inputs = padded(model, 5)
    expected = generated(model, **inputs).sequences
    copied, weight = copy.deepcopy(model), weakref.ref(model.lm_head.weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()
    assert torch.equal(assert_as_without(copied, **inputs).sequences, expected)


def test_a_model_needs_no_name_and_others_of_its_class_are_left_alone(passes):
    ids = torch.tensor([[9, 8, 7]])
    found = sped_up("llama", "cpu").generate(ids, max_new_tokens=4)
    assert passes[-3:] == [1] * 3
    passes.clear()
    assert torch.equal(tiny_model().generate(ids, max_new_tokens=4, suppress_tokens=[0]), found)
    assert passes == []
    assert "streamer" in inspect.signature(sped_up("llama", "cpu").generate).parameters


def test_threads_share_a_model(packed):
    def reply(length):
        return generated(packed, **padded(packed, length)).sequences.tolist()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(reply, range(3, 9))) == list(map(reply, range(3, 9)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits(packed, dtype):
    inputs = padded(packed, 9) | {"max_new_tokens": 8}
    half = copy.deepcopy(packed).to(dtype)
    found = generated(half, **inputs)
    assert set(fast_path(half).fused) >= EVERYTHING
    exact, usual = (one(found.sequences).logits[0, 8:-1].float() for one in (packed, half))
    assert (torch.cat(found.logits) - exact).norm() < 1.5 * (usual - exact).norm()


@pytest.mark.gpu
def test_packed_experts_run_in_a_graph(tmp_path):
    tiny_model("qwen3_moe", **EXPERTS).save_pretrained(tmp_path / "float")
    tiny_tokenizer().save_pretrained(tmp_path / "float")
    saliq.quantize(tmp_path / "float", tmp_path / "packed", effort="rtn")
    model = saliq.load(tmp_path / "packed", "float32", "cuda")
    assert_as_without(model, **padded(model, 5, 3))
    assert fast_path(model).has_graphs


def test_a_cpu_replays_its_steps_until_the_settings_change(caplog):
    model = sped_up("qwen2", "cpu")
    fast_path(model)
    with caplog.at_level(logging.DEBUG, "saliq"):
        assert_as_without(model, **padded(model, 5))
        with exact():
            assert_as_without(model, **padded(model, 7))
    events = [message.split()[0] for message in caplog.messages if "CPU graph" in message]
    assert events == ["Recorded", "Replayed", "Replayed", "Replayed"] * 2


def test_an_int8_head_keeps_the_likeliest_logits(tmp_path, device):
    dense = save_packed(tmp_path, tiny_model(vocab_size=1 << 18, tie_word_embeddings=True))
    model = saliq.load(tmp_path, "bfloat16", device)
    found = torch.cat(generated(model, **padded(model, 5)).logits)
    with exact():
        expected = torch.cat(generated(model, **padded(model, 5)).logits)
    assert 0 < (found - expected).norm() < 0.01 * expected.norm()
    # The order of a sum may tip one rounding.
    assert (found.topk(16).values != expected.topk(16).values).sum() <= 1
    for other in saliq.load(tmp_path, "float32", device), dense.to(device, torch.bfloat16):
        assert not fast_path(other).fused["Int8Head"]
