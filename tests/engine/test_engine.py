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
from tiny import tiny_model, tiny_tokenizer

from saliq.core.errors import ModelError, ResourceError
from saliq.engine.core import Engine
from saliq.engine.request import Request
from saliq.engine.runners import eager
from saliq.engine.sampling import SamplingParams
from saliq.hf import caches

ROPE = {"rope_theta": 100.0, "rope_type": "default"}
LONG_ROPE = ROPE | {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
SHAPES = {
    "gemma2": {"sliding_window": 8, "head_dim": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8, "head_dim": 16, "n_groups": 1, "state_size": 8, "chunk_size": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},
    "roformer": {"is_decoder": True},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 64},
    "phi3": {"original_max_position_embeddings": 33, "rope_parameters": LONG_ROPE},
}
IMAGE, IMAGE_START = 260, 261


on_both_paths = pytest.mark.parametrize("switch", ["0", "1"], indirect=True)


@pytest.fixture(autouse=True)
def switch(request, monkeypatch):
    """Most of these are about the path that every model can take."""
    setting = getattr(request, "param", "0")
    monkeypatch.setenv("SALIQ_FAST", setting)
    return setting


def endless(model):
    model.generation_config.suppress_tokens = [0]
    return model


def model_of(family, **options):
    return endless(tiny_model(family, **SHAPES.get(family, {}), **options))


def engine_for(model, max_batch=1):
    return Engine(model, tiny_tokenizer(), max_batch)


def shapes_seen(model):
    shapes = []
    embeddings = model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape)))
    return shapes


@pytest.mark.parametrize(
    ("family", "max_batch", "rows", "reused"),
    [
        ("llama", 4, 3, (27, 46)),
        ("gpt2", 4, 3, (27, 46)),
        ("bloom", 4, 3, (27, 46)),
        ("gemma2", 4, 3, (27, 32)),  # Sliding windows go back to a snapshot.
        ("lfm2", 4, 3, (27, 32)),
        ("mamba2", 4, 3, [(0, 0), (27, 32)]),
        ("jamba", 4, 3, [(0, 0), (27, 32)]),
        ("roformer", 4, 1, [(0, 0), (27, 46)]),  # It would count padding as positions.
        ("recurrent_gemma", 1, 1, (0, 0)),  # Its modules hold the state.
    ],
)
def test_company_and_history_change_nothing(family, max_batch, rows, reused):
    model = model_of(family)
    crowded = engine_for(model, 4)
    shapes = shapes_seen(model)
    assert_a_crowd_matches_single_runs(crowded, model)
    assert (crowded.runner.max_batch, max(shapes)[0]) == (max_batch, rows)
    spared = assert_turns_match_single_runs(engine_for(model), model)
    # Whether some can go on from a cache depends on the version of transformers.
    assert spared in (reused if isinstance(reused, list) else [reused])


@pytest.mark.parametrize(("family", "is_batching"), [("llama", True), ("roformer", False)])
def test_sixteen_bits_do_not_sway_the_verdict(family, is_batching):
    model = model_of(family, dtype=torch.bfloat16)
    assert engine_for(model, 2).runner.is_batching == is_batching


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_batch_outgrows_its_spare_columns(family, monkeypatch):
    monkeypatch.setattr(caches, "_SPARE_COLUMNS", 3)
    model = model_of(family)
    assert_a_crowd_matches_single_runs(engine_for(model, 4), model)


@on_both_paths
def test_one_row_passing_the_rope_threshold_leaves_the_others_alone():
    model = model_of("phi3")
    crowded = engine_for(model, 4)
    assert crowded.runner.is_batching
    assert_a_crowd_matches_single_runs(crowded, model)


def test_a_long_prompt_is_prefilled_in_chunks_and_pads_nobody(monkeypatch):
    monkeypatch.setattr(eager, "_FREE_PADDING", 16)
    model = model_of("llama")
    crowded = engine_for(model, 4)
    crowded.scheduler.max_tokens = 41
    shapes = shapes_seen(model)
    short, long = greedy(random_prompt(4), 6), greedy(random_prompt(100), 3)
    written = run(crowded, {short: 0, long: 1})
    assert shapes[:7] == [(1, 4), (1, 1), (1, 40), (1, 1), (1, 40), (1, 1), (1, 20)]
    assert set(shapes[7:]) == {(1, 1)}
    for request, outputs in written.items():
        assert_as_generated(model, request, outputs)


def test_no_more_run_than_max_batch():
    model = model_of("llama")
    narrow = engine_for(model, 2)
    shapes = shapes_seen(model)
    written = run(narrow, {greedy(random_prompt(3 + n), 4): 0 for n in range(5)})
    assert max(shapes)[0] == 2
    assert [len(outputs) for outputs in written.values()] == [4] * 5


@on_both_paths
def test_a_seed_holds_in_any_company():
    crowded = engine_for(model_of("llama"), 4)

    def sampled(seed, **settings):
        return Request(random_prompt(5), SamplingParams(12, 1.5, seed=seed, **settings), 100)

    alone = sampled(1)
    expected = run(crowded, {alone: 0})[alone][-1].reply
    requests = [sampled(2), sampled(1, top_k=2), sampled(1), sampled(None)]
    written = run(crowded, dict(zip(requests, (0, 0, 3, 5), strict=True)))
    assert [written[one][-1].reply == expected for one in requests] == [False, False, True, False]


@on_both_paths
def test_failures_end_only_the_requests_that_they_touch():
    model = model_of("llama")
    crowded = engine_for(model, 4)
    model.get_input_embeddings().weight.data[250] = torch.nan

    def run_out(_, inputs):
        if 251 in inputs[0]:
            raise torch.OutOfMemoryError

    model.get_input_embeddings().register_forward_pre_hook(run_out)
    good, large = greedy(random_prompt(5), 5), greedy([251, *random_prompt(12)], 5)
    spoiled = Request([9], SamplingParams(5, 1, logit_bias={250: 100}), 100)
    outcomes = {request: [] for request in (spoiled, good, large)}
    for request in outcomes:
        crowded.add(request)
    while not crowded.is_idle:
        for request, outcome in crowded.step():
            outcomes[request].append(outcome)
    assert [type(outcome) for outcome in outcomes[large]] == [ResourceError]
    assert [type(outcome) for outcome in outcomes[spoiled][1:]] == [ModelError]
    assert len(outcomes[good]) == 5
    assert_as_generated(model, good, outcomes[good])


@pytest.fixture
def qwen_vl():
    text = tiny_model("qwen2").config.to_dict() | {"model_type": "qwen2_vl_text"}
    text["rope_parameters"] = ROPE | {"mrope_section": [2, 3, 3]}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 64, "num_heads": 2, "patch_size": 2}
    config = transformers.Qwen2VLConfig(
        text_config=text,
        vision_config=vision | {"initializer_range": 0.3},
        image_token_id=IMAGE,
        vision_start_token_id=IMAGE_START,
    )
    return endless(transformers.Qwen2VLForConditionalGeneration(config).eval())


def shown(after, side, seed=0, **options):
    """A picture of `side` by `side` tokens, which take up only `side` positions."""
    prompt = [9, IMAGE_START, *[IMAGE] * side**2, *after]
    random = torch.Generator().manual_seed(seed)
    media = {
        "pixel_values": torch.randn(4 * side**2, 24, generator=random),
        "image_grid_thw": torch.tensor([[1, 2 * side, 2 * side]]),
        "mm_token_type_ids": (torch.tensor([prompt]) == IMAGE).int(),
    }
    return greedy(prompt, 6, media=media, **options)


@on_both_paths
def test_pictures_keep_their_own_positions_in_a_batch(qwen_vl, switch):
    crowded = engine_for(qwen_vl, 4)
    shapes = shapes_seen(qwen_vl)
    requests = [shown([20, 21], 4), greedy(random_prompt(7), 6), shown([22], 2)]
    written = run(crowded, dict(zip(requests, (0, 1, 2), strict=True)))
    assert ((1, 3) if switch == "1" else (3, 1)) in shapes
    for request, outputs in written.items():
        assert_as_generated(qwen_vl, request, outputs)


@on_both_paths
def test_a_picture_is_looked_at_once_unless_it_changes(qwen_vl):
    chatting = engine_for(qwen_vl)
    for after, seed, reused in [([20], 0, 0), ([20, 1, 2], 0, 19), ([20, 1, 2, 3], 1, 0)]:
        request, looks = shown(after, 4, seed), []
        with qwen_vl.model.visual.register_forward_hook(lambda *_, to=looks: to.append(1)):
            outputs = run(chatting, {request: 0})[request]
        assert (request.reused, len(looks)) == (reused, 0 if reused else 1)
        assert_as_generated(qwen_vl, request, outputs)


@on_both_paths
def test_pictures_are_not_mistaken_for_each_other_in_a_crowd(qwen_vl):
    crowded = engine_for(qwen_vl, 4)
    requests = [shown([20, 21], 4, seed) for seed in (0, 1, 0, 1)]
    for request, outputs in run(crowded, dict.fromkeys(requests, 0)).items():
        assert_as_generated(qwen_vl, request, outputs)
    assert [request.reused for request in requests] == [0, 0, 19, 19]


@on_both_paths
def test_a_picture_that_nobody_waits_for_is_dropped_at_once(qwen_vl):
    crowded, left, other = engine_for(qwen_vl, 4), shown([20], 4), greedy(random_prompt(7), 3)
    visual, finished = qwen_vl.model.visual, []
    visual.patch_embed.register_forward_hook(lambda *_: setattr(left, "is_cancelled", True))
    visual.blocks[0].register_forward_hook(lambda *_: finished.append(1))
    crowded.add(left)
    [(_, outcome)] = crowded.step()
    assert ("cancelled" in str(outcome), finished, crowded.is_idle) == (True, [], True)
    assert_as_generated(qwen_vl, other, run(crowded, {other: 0})[other])


@pytest.mark.parametrize(("family", "reused"), [("bloom", [0, 80, 80]), ("lfm2", [0, 0, 80])])
@on_both_paths
def test_a_system_prompt_is_reused_without_pages(family, reused):
    """Recurrent states are copied where two prompts have parted, for the third."""
    model = model_of(family)
    crowded, system = engine_for(model, 4), random_prompt(80)
    requests = [greedy([*system, 200 + seed, *random_prompt(30, seed)], 3) for seed in range(3)]
    for request, outputs in run(crowded, dict(zip(requests, (0, 9, 18), strict=True))).items():
        assert_as_generated(model, request, outputs)
    assert [request.reused for request in requests] == reused


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2"])
def test_on_a_gpu(family):
    model = model_of(family).cuda()
    crowded = engine_for(model, 4)
    assert crowded.runner.is_batching
    assert_a_crowd_matches_single_runs(crowded, model)
    assert min(assert_turns_match_single_runs(engine_for(model), model)) > 0
