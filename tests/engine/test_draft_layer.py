"""`--draft mtp`: a model's own layer guesses, and changes no reply."""

import copy

import pytest
import torch
import transformers
from consumers.families import add_draft_layer, save_family
from engine.runs import assert_as_generated, greedy, random_prompt, run
from runs import edit_tensors, quantize, tensors_in
from tiny import RECURRENT, remembering, save_tiny, tiny_model, tiny_tokenizer
from tiny_vlm import save_tiny_vlm
from typer.testing import CliRunner

import saliq
from saliq.cli import app
from saliq.cli.drafts import DraftChoice
from saliq.engine import draft_layer, drafting
from saliq.engine.cache.manager import CacheSettings
from saliq.engine.core import Engine
from saliq.runtime.loading import SavedModel

BLOCK = "model.layers.2."


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Its layer weighs the token and the hidden state unequally, so that a swap would show."""
    folder = tmp_path_factory.mktemp("mtp") / "llama"
    add_draft_layer(save_tiny(folder, model=tiny_model(max_position_embeddings=1024)), "llama")
    edit_tensors(folder, lambda tensors: tensors[f"{BLOCK}eh_proj.weight"][:, 64:].mul_(0.3))
    return folder


@pytest.fixture(autouse=True)
def only_the_layer(monkeypatch):
    monkeypatch.setattr(drafting.PromptLookup, "_guess", lambda *_: [])


def engine_for(folder, device, max_batch=1):
    saved = SavedModel(folder)
    model = saved.load(torch.float32, torch.device(device))
    drafter = DraftChoice("mtp", saved).load(model)
    return model, Engine(model, tiny_tokenizer(), max_batch, drafter=drafter), drafter


def recording(monkeypatch, drafter):
    """For each sequence and proposal: its tokens so far, and the guesses."""
    found, propose = [], drafter.propose

    def noting(most):
        drafts = propose(most)
        found.extend((list(seq.tokens), own) for seq, own in drafts.items())
        return drafts

    monkeypatch.setattr(drafter, "propose", noting)
    return found


@torch.no_grad()
def plain_guesses(folder, tokens, count, first=0):
    """By transformers' own modules and without a cache, from the hidden state at `first` on."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    own = {
        key.removeprefix(BLOCK): t.float() for key, t in tensors_in(folder).items() if BLOCK in key
    }
    hidden, tokens = model.model(torch.tensor([tokens])).last_hidden_state[0, first:-1], [*tokens]
    del model.model.layers[1:]
    model.model.layers[0].load_state_dict(own, strict=False)
    model.model.norm.weight.copy_(own["shared_head.norm.weight"])
    for _ in range(count):
        embedded = model.model.embed_tokens(torch.tensor(tokens[first + 1 :]))
        halves = (
            torch.nn.functional.rms_norm(x, (64,), own[f"{name}.weight"], model.config.rms_norm_eps)
            for name, x in (("enorm", embedded), ("hnorm", hidden))
        )
        joined = torch.cat([*halves], -1) @ own["eh_proj.weight"].T
        last = model.model(inputs_embeds=joined[None], use_cache=False).last_hidden_state[0, -1:]
        hidden = torch.cat((hidden, last))
        tokens.append(int(model.lm_head(last).argmax()))
    return tokens[-count:]


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_the_own_layer_guesses_as_plain_code_does(llama, device, monkeypatch, runs_ahead):
    monkeypatch.setattr(drafting, "_LEAST_CONFIDENCE", 0.0)
    monkeypatch.setattr(draft_layer, "_CHUNK", 64)
    model, engine, drafter = engine_for(llama, device, max_batch=2)
    engine.runs_ahead, drafter.most_sequences = runs_ahead, 2
    proposals = recording(monkeypatch, drafter)
    requests = [greedy(random_prompt(150), 14), greedy(random_prompt(7), 14)]
    written = run(engine, dict(zip(requests, (0, 4), strict=True)))
    for request in requests:
        assert_as_generated(model, request, written[request])
    assert len(proposals) > 10 and max(len(drafts) for _, drafts in proposals) == 7
    for tokens, drafts in proposals[::2] + proposals[-1:]:
        assert drafts == plain_guesses(llama, tokens, len(drafts))
    assert drafter._kv_cache.num_held == 0


def test_after_a_reused_or_long_prompt_it_reads_the_end(llama, device, monkeypatch):
    _, engine, drafter = engine_for(llama, device)
    monkeypatch.setattr(draft_layer, "_MOST_UNREAD", 100)
    proposals, prompt = recording(monkeypatch, drafter), random_prompt(150)
    for asked, first in ((prompt, 50), ([*prompt, 9, 10], 150)):
        proposals.clear()
        run(engine, {greedy(asked, 4): 0})
        tokens, drafts = proposals[0]
        assert drafts and drafts == plain_guesses(llama, tokens, len(drafts), first)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["glm4_moe", "deepseek_v3", "qwen3_next"])
@pytest.mark.parametrize("options", [{}, {"pack_drafts": True}])
def test_a_result_guesses_as_its_dense_copy_does(tmp_path, monkeypatch, family, options):
    source = add_draft_layer(save_family(tmp_path / "source", family), family)
    quantize(source, out := tmp_path / "out", effort="rtn", **options)
    saliq.convert(out, tmp_path / "dense", "dense", dtype="float32")
    found, prompt = [], random_prompt(20)
    for folder in (out, tmp_path / "dense"):
        _, engine, drafter = engine_for(folder, "cpu")
        found.append(recording(monkeypatch, drafter))
        with saliq.kernels.exact():
            run(engine, {greedy(prompt, 12): 0})
    assert found[0] == found[1] and all(drafts for _, drafts in found[0]) and found[0]


def test_the_command(llama, tmp_path):
    def generate(model, draft):
        usual = ["--prompt", "Hi", "--max-new-tokens", "9", "--temperature", "0"]
        return CliRunner().invoke(app, ["generate", str(model), *usual, "--draft", draft])

    assert generate(llama, "mtp").stdout == generate(llama, "none").stdout != ""
    assert "has none" in str(generate(save_tiny(tmp_path / "plain"), "mtp").exception)
    damaged = add_draft_layer(save_tiny(tmp_path / "damaged"), "llama")
    edit_tensors(damaged, lambda tensors: tensors.update({f"{BLOCK}hnorm.weight": torch.ones(3)}))
    assert "hnorm.weight" in str(generate(damaged, "mtp").exception)


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5"])
def test_a_hybrid_guesses_as_plain_code_does(tmp_path, device, monkeypatch, family):
    """Qwen3.5's layer has full attention, and norms that add 1 to their gains."""
    if family == "qwen3_5":
        save_tiny_vlm(tmp_path, family)
    else:
        save_tiny(tmp_path, model=remembering(tiny_model(family, **RECURRENT)))
    stored, joining = tensors_in(tmp_path), torch.randn(64, 128) / 8
    block = {key.split("layers.2.")[1]: t for key, t in stored.items() if "layers.2." in key}
    gains = {name: torch.randn(64) / 2 for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    added = {f"layers.0.{key}": tensor.flip(0) for key, tensor in block.items()}
    added |= {f"{name}.weight": gain for name, gain in gains.items()}
    added |= {"fc.weight": joining, "norm.weight": torch.randn(64) / 2}
    edit_tensors(tmp_path, lambda own: own.update({f"mtp.{key}": added[key] for key in added}))
    model, engine, drafter = engine_for(tmp_path, device)
    proposals, request = recording(monkeypatch, drafter), greedy(random_prompt(30), 9)
    assert_as_generated(model, request, run(engine, {request: 0})[request])

    text = copy.deepcopy(model.get_decoder()).cpu().requires_grad_(False)
    layer = copy.deepcopy(text)
    layer.layers, layer.config.layer_types = layer.layers[2:], ["full_attention"]
    layer.load_state_dict(added, strict=False)
    assert len(proposals) > 5
    for tokens, drafts in proposals:
        ids = torch.tensor([tokens])
        inputs = text.embed_tokens(ids[:, 1:]), text(ids[:, :-1]).last_hidden_state
        halves = (
            torch.nn.functional.rms_norm(x, (64,), 1 + gain, text.config.rms_norm_eps)
            for x, gain in zip(inputs, gains.values(), strict=True)
        )
        last = layer(inputs_embeds=torch.cat([*halves], -1) @ joining.T, use_cache=False)[0][0, -1]
        assert drafts[0] == (stored["lm_head.weight"] @ last).argmax()


def test_opaque_states_are_refused(tmp_path):
    source = save_tiny(tmp_path, "lfm2", layer_types=["conv", "full_attention"])
    model = SavedModel(source).load(torch.float32, torch.device("cpu"))
    with pytest.raises(saliq.SettingsError, match="recurrent states"):
        draft_layer.DraftLayer(model, tiny_model(), None, CacheSettings())
