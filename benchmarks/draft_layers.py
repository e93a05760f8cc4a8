"""How often a model's own draft layer is right, float or packed, and after --rotate.

python benchmarks/draft_layers.py MODEL WORK --texts TEXT...

No small model has such a layer, so one is trained for a Llama on the embedded corpus, in
DeepSeek's layout. A guess is right if it is the result's own likeliest token.
"""

import argparse
import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import saliq
from saliq.calibration.preparation import prepare
from saliq.checkpoint.hub.resolving import model_folder

ROW, ROWS, ROWS_AT_ONCE, EPOCHS, COMMON_TOKENS, WINDOWS = 256, 560, 2, 5, 8192, 24
RECIPES = {
    "float": {},
    "packed": {"pack_drafts": True},
    "float, rotated": {"rotate": True},
    "packed, rotated": {"rotate": True, "pack_drafts": True},
}


def new_draft(model):
    config, norm = model.config, type(model.model.norm)
    draft, width = type(model.model.layers[0])(config, 0), config.hidden_size
    draft.enorm, draft.hnorm = norm(width, config.rms_norm_eps), norm(width, config.rms_norm_eps)
    draft.eh_proj = nn.Linear(2 * width, width, bias=False)
    draft.shared_head = nn.ModuleDict({"norm": norm(width, config.rms_norm_eps)})
    return draft


def guessed(model, draft, ids, hidden):
    """The head's inputs for all tokens but the first, without the model's own work on them."""
    embedded = draft.enorm(model.model.embed_tokens(ids[:, 1:]))
    joined = draft.eh_proj(torch.cat((embedded, draft.hnorm(hidden[:, :-1])), -1))
    angles = model.model.rotary_emb(joined, torch.arange(joined.shape[1])[None])
    return draft.shared_head.norm(draft(joined, position_embeddings=angles))


def read_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def trained(model, tokenizer):
    sizes = {"samples": ROWS, "seq_len": ROW, "vocab_size": len(tokenizer)}
    ids = torch.tensor([r for r in prepare(None, tokenizer, seed=0, **sizes).rows if len(r) == ROW])
    hidden = torch.cat([model.model(rows).last_hidden_state for rows in ids.split(8)])
    head = model.lm_head.weight[ids.flatten().bincount().topk(COMMON_TOKENS).indices]
    torch.manual_seed(0)
    draft = new_draft(model)
    batches = torch.cat([torch.randperm(len(ids)) for _ in range(EPOCHS)]).split(ROWS_AT_ONCE)
    optimizer = torch.optim.AdamW(draft.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, len(batches), pct_start=0.05)
    for rows in batches:
        logits = guessed(model, draft, ids[rows], hidden[rows]).flatten(0, 1) @ head.T
        wanted = (hidden[rows, 1:].flatten(0, 1) @ head.T).softmax(-1)
        nn.functional.cross_entropy(logits, wanted).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return draft


def write_source(name, folder):
    model, tokenizer = (
        read_model(original := model_folder(name)),
        AutoTokenizer.from_pretrained(name),
    )
    prefix = f"model.layers.{model.config.num_hidden_layers}."
    tensors = load_file(original / "model.safetensors")
    tensors |= {prefix + k: t.bfloat16() for k, t in trained(model, tokenizer).state_dict().items()}
    config = json.loads((original / "config.json").read_text()) | {"num_nextn_predict_layers": 1}
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


@torch.no_grad()
def accepted(folder, texts):
    model, tokenizer = read_model(folder), AutoTokenizer.from_pretrained(folder)
    draft, prefix = new_draft(model), f"model.layers.{model.config.num_hidden_layers}."
    stored = {k: t for file in folder.glob("*.safetensors") for k, t in load_file(file).items()}
    draft.load_state_dict({key: stored[prefix + key] for key in draft.state_dict()})
    shares = {}
    for text in texts:
        ids = torch.tensor(tokenizer(text.read_text("utf-8"), add_special_tokens=False).input_ids)
        windows = ids[: len(ids) // ROW * ROW].view(-1, 1, ROW)
        rights = []
        for window in windows[:: max(1, len(windows) // WINDOWS)][:WINDOWS]:
            hidden = model.model(window).last_hidden_state
            both = hidden[:, 1:], guessed(model, draft, window, hidden)
            rights.append(torch.eq(*(model.lm_head(own).argmax(-1) for own in both)))
        shares[text.stem] = round(float(torch.cat(rights).float().mean()), 4)
    return shares


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("work", type=Path)
    parser.add_argument("--texts", type=Path, nargs="+", required=True)
    args = parser.parse_args()
    source, dense = args.work / "source", args.work / "dense"
    if not (source / "model.safetensors").exists():
        write_source(args.model, source)
    print(json.dumps({"draft": "the original's"} | accepted(source, args.texts)), flush=True)
    for number, (name, options) in enumerate(RECIPES.items()):
        out = args.work / str(number)
        saliq.quantize(source, out, effort="fast", samples=16, device="cpu", **options)
        saliq.convert(out, dense, format="dense", dtype="float32")
        print(json.dumps({"draft": name} | accepted(dense, args.texts)), flush=True)
        shutil.rmtree(dense)


if __name__ == "__main__":
    main()
