"""Prompts share pages, replies give way when there are too few, and no reply shows any of it."""

import random

import pytest
import torch
from engine.runs import assert_as_generated, greedy, random_prompt, run
from tiny import RECURRENT, remembering, tiny_model, tiny_tokenizer

from saliq.core.errors import ModelError, ResourceError, SettingsError
from saliq.engine.cache.manager import CacheSettings
from saliq.engine.core import Engine
from saliq.engine.drafting import PromptLookup
from saliq.engine.request import Request
from saliq.engine.sampling import SamplingParams
from saliq.kernels.fused_ops import LAG, PAGE

CONTEXT = 4096
SLIDING, FULL = "sliding_attention", "full_attention"
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 150},
    "gemma3_text": {
        **{"sliding_window": 40, "head_dim": 16, "num_hidden_layers": 3},
        "layer_types": [SLIDING, FULL, SLIDING],
    },
    "lfm2": {"layer_types": ["conv", FULL]},
    "qwen3_5_text": RECURRENT,
}


def model_of(family, device, **options):
    model = tiny_model(family, **FAMILIES[family], max_position_embeddings=CONTEXT, **options)
    model.generation_config.suppress_tokens = [0]
    return remembering(model).to(device)


def engine_for(model, pages=None, max_batch=8, **options):
    page_bytes = Engine(model, None).runner.fused.kv_cache.pool.page_bytes
    cache = CacheSettings(pages and pages * page_bytes)
    engine = Engine(model, tiny_tokenizer(), max_batch, cache, **options)
    engine.scheduler.max_tokens = 256
    return engine


def assert_all_as_generated(model, written):
    for request, outputs in written.items():
        assert_as_generated(model, request, outputs)


def assert_no_page_is_lost(engine):
    kv_cache = engine.runner.fused.kv_cache
    assert kv_cache.num_held == 0
    assert kv_cache.num_idle + len(set(kv_cache.pool.free)) == kv_cache.pool.size
    assert kv_cache.pool.size <= kv_cache.pool.limit


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3_text"])
@pytest.mark.parametrize("gap", [0, 20], ids=["at once", "in turn"])
def test_a_system_prompt_is_read_once(device, passes, family, gap):
    model, system = model_of(family, device), random_prompt(700)
    engine = engine_for(model)
    requests = [greedy([*system, 200 + at, *random_prompt(9)], 4, CONTEXT) for at in range(3)]
    requests.append(greedy(requests[0].prompt, 4, CONTEXT))
    passes.clear()
    written = run(engine, {request: gap * at for at, request in enumerate(requests)})
    assert [request.reused for request in requests] == [0, 700, 700, 709]
    assert sum(passes) == 710 + 10 + 10 + 1 + 4 * 3
    assert_all_as_generated(model, written)
    assert_no_page_is_lost(engine)


@pytest.mark.parametrize("gap", [0, 20], ids=["at once", "in turn"])
def test_recurrent_states_are_kept_where_prompts_part(device, gap):
    """That is known only once a second prompt has come, which therefore reads all of its own."""
    model, system = model_of("qwen3_5_text", device), random_prompt(700)
    engine = engine_for(model)
    requests = [greedy([*system, 200 + at, *random_prompt(29)], 4, CONTEXT) for at in range(4)]
    requests.append(greedy(requests[0].prompt, 4, CONTEXT))
    written = run(engine, {request: gap * at for at, request in enumerate(requests)})
    assert [request.reused for request in requests] == [0, 0, 700, 700, 729]
    assert_all_as_generated(model, written)
    assert_no_page_is_lost(engine)


@pytest.mark.parametrize(("kept", "reused"), [(200 - LAG, 200 - LAG), (199 - LAG, 0), (205, 205)])
def test_recurrent_states_serve_near_the_ends_of_a_prompt_and_its_reply(device, kept, reused):
    model = model_of("qwen3_5_text", device)
    engine, first = engine_for(model), greedy(random_prompt(200), 6, CONTEXT)
    history = first.prompt + [output.token for output in run(engine, {first: 0})[first]]
    second = greedy([*history[:kept], 250, *random_prompt(20)], 4, CONTEXT)
    assert_all_as_generated(model, run(engine, {second: 0}))
    assert second.reused == reused


def test_the_longest_context_fits_beside_recurrent_states_and_their_snapshot(device):
    model = model_of("qwen3_5_text", device)
    engine = engine_for(model, pages=10)
    prompt = random_prompt(engine.most_context - 3)
    for _ in range(2):
        request = greedy(prompt, 9, CONTEXT)
        assert_all_as_generated(model, written := run(engine, {request: 0}))
        assert len(written[request]) == 3
    assert request.reused == len(prompt) - 1
    assert_no_page_is_lost(engine)


def test_a_short_prompt_joins_a_long_one_at_the_next_step(device):
    engine = engine_for(model_of("llama", device))
    engine.runs_ahead = False
    long, hello = greedy(random_prompt(2000), 1, CONTEXT), greedy(random_prompt(5), 9, CONTEXT)
    engine.add(long)
    assert engine.step() == []
    engine.add(hello)
    assert [[request for request, _ in engine.step()] for _ in range(4)] == [[hello]] * 4


def test_a_window_holds_only_its_window(device):
    model = model_of("gemma3_text", device)
    engine, request = engine_for(model), greedy(random_prompt(12 * PAGE + 2), 9, CONTEXT)
    engine.add(request)
    outputs = []
    while len(outputs) < 3:
        outputs += [output for _, output in engine.step()]
    assert engine.runner.fused.kv_cache.num_held == 13 + 2 * 2
    assert_as_generated(model, request, outputs)


@pytest.mark.parametrize(
    ("family", "pages", "runs_ahead"),
    [("llama", 5, True), ("gemma3_text", 14, False), ("lfm2", 5, True), ("qwen3_5_text", 14, True)],
)
def test_replies_that_outgrow_the_cache_give_way_and_come_back(device, family, pages, runs_ahead):
    model = model_of(family, device)
    engine = engine_for(model, pages)
    engine.runs_ahead = runs_ahead
    requests = [greedy(random_prompt(55, seed), 90, CONTEXT) for seed in range(4)]
    written = run(engine, dict.fromkeys(requests, 0))
    assert engine.scheduler.num_preemptions > 0
    assert [len(outputs) for outputs in written.values()] == [90] * 4
    assert_all_as_generated(model, written)
    assert_no_page_is_lost(engine)


def test_the_cache_bounds_the_context(device):
    engine = engine_for(model_of("llama", device), pages=3)
    assert engine.most_context == 2 * PAGE
    with pytest.raises(ResourceError, match="256 tokens"):
        engine.add(greedy(random_prompt(2 * PAGE), 1, CONTEXT))
    request = greedy(random_prompt(2 * PAGE - 3), 9, CONTEXT)
    reply = run(engine, {request: 0})[request][-1].reply
    assert (len(reply.tokens), reply.ended_by) == (3, "context")


def test_a_prompt_that_overflows_leaves_nothing_for_others(device):
    model = model_of("llama", device)
    model.get_input_embeddings().weight.data[250] = torch.nan
    engine, system = engine_for(model), random_prompt(150)
    with pytest.raises(ModelError, match="not finite"):
        run(engine, {greedy([*system, 250, 9], 2, CONTEXT): 0})
    request = greedy([*system, 9], 2, CONTEXT)
    assert_all_as_generated(model, run(engine, {request: 0}))
    assert_no_page_is_lost(engine)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_an_fp8_cache_takes_a_byte_a_number(device, family):
    model, prompt = model_of(family, device), random_prompt(300)
    engines = [Engine(model, None, 1, CacheSettings(is_fp8=one)) for one in (False, True)]
    sizes = [engine.runner.fused.kv_cache.pool.page_bytes for engine in engines]
    assert sizes[0] == 4 * sizes[1]
    logprobs = []
    for engine in engines:
        request = Request(prompt, SamplingParams(5, 0, logit_bias={9: 100}, logprobs=0), CONTEXT)
        logprobs.append(
            torch.tensor([one.logprobs.chosen for one in run(engine, {request: 0})[request]])
        )
    assert 1e-4 < (logprobs[1] - logprobs[0]).abs().mean() < 0.1
    with pytest.raises(SettingsError, match="needs the fast path"):
        Engine(tiny_model("bloom"), None, 1, CacheSettings(is_fp8=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "pages", "runs_ahead"),
    [
        ("llama", 8, True),
        ("mistral", 6, False),
        ("gemma3_text", 17, True),
        ("qwen3_5_text", 32, True),
        ("qwen3_5_text", 40, False),
    ],
)
def test_a_crowd_in_a_cache_too_small_for_it(device, family, pages, runs_ahead):
    """Prompts branch off each other, some are sampled, and a fifth of the clients leave."""
    model, chance = model_of(family, device), random.Random(pages)
    stems = [random_prompt(400, seed) for seed in range(3)]

    def request_for(seed):
        prompt = chance.choice(stems)[: chance.randrange(400)] + random_prompt(1 + seed % 40, seed)
        temperature, top_p = chance.choice([(0, None), (1, 0.3)])
        sampling = SamplingParams(chance.randint(1, 150), temperature, top_p, seed, top_k=0)
        return Request(prompt, sampling, CONTEXT)

    arrivals = {request_for(seed): chance.randrange(300) for seed in range(40)}
    departures = {one: step + chance.randrange(60) for one, step in list(arrivals.items())[:8]}
    engine = engine_for(model, pages, drafter=PromptLookup(model.device))
    engine.runs_ahead = runs_ahead
    written = run(engine, arrivals, departures)
    assert any(request.reused for request in written)
    assert engine.scheduler.num_preemptions or family != "llama"  # Windows give pages back.
    assert_no_page_is_lost(engine)
    alone = Engine(model, None, 1, CacheSettings(reuses=False))
    alone.runs_ahead = False
    for request, outputs in written.items():
        expected = run(alone, {request: 0})[request][-1].reply.tokens
        count = len(outputs) if request in departures else len(expected)
        assert tuple(output.token for output in outputs) == expected[:count]
