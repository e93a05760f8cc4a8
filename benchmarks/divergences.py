"""KL(original || result) between two transformers models, in several ways."""

import torch

WINDOWS, WINDOW = 12, 1024
LONG_WINDOWS, LONG_WINDOW = 4, 8000
REPLY_TOKENS = 128
# Model-written.
QUESTIONS = (
    "Why do leaves change colour in autumn?",
    "Write a Python function that merges two sorted lists.",
    "Plan a weekend in Lisbon for a family with two small children.",
    "A train covers 210 km in 1 hour and 45 minutes. What is its speed? Show the steps.",
    "Write a polite email that asks a landlord to repair the heating.",
    "What is the difference between a virus and a bacterium?",
    "Tell a short story about a lighthouse keeper who is afraid of the dark.",
    "Explain what an index does in a database, with an SQL example.",
    "How do I make a vegetable stock?",
    "Summarize the causes of the French Revolution.",
    "Which is better for a beginner, guitar or piano? Give reasons.",
    "My laptop gets hot and slow after ten minutes. What should I check?",
    "Explain compound interest to a ten-year-old.",
    "Write four lines of verse about rain on a tin roof, and explain the rhyme.",
    "What are the arguments for and against nuclear power?",
    "Give me five tips for a first job interview.",
)


@torch.no_grad()
def by_token(reference, model, ids):
    logits = (own(ids[None], use_cache=False).logits[0, :-1] for own in (reference, model))
    expected, actual = (own.log_softmax(-1) for own in logits)
    return (expected - actual).mul_(expected.exp_()).sum(-1)


def on_windows(reference, model, tokenizer, text, count=WINDOWS, length=WINDOW):
    """`[count, length - 1]`, spaced evenly over the text."""
    ids = torch.tensor(tokenizer(text.read_text("utf-8"), add_special_tokens=False).input_ids)
    windows = ids[: len(ids) // length * length].view(-1, length).to(reference.device)
    chosen = windows[:: max(1, len(windows) // count)][:count]
    return torch.stack([by_token(reference, model, window) for window in chosen])


def on_replies(reference, model, tokenizer):
    """Of the tokens of the original's greedy replies."""
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    options = {"padding": True, "padding_side": "left", "add_special_tokens": False}
    prompts = tokenizer(texts, return_tensors="pt", **options).to(reference.device)
    rows = reference.generate(**prompts, max_new_tokens=REPLY_TOKENS, do_sample=False)
    found = []
    for row, mask in zip(rows, prompts.attention_mask, strict=True):
        asked = int(mask.sum())
        length = [*row[len(mask) :].tolist(), tokenizer.eos_token_id].index(tokenizer.eos_token_id)
        ids = row[len(mask) - asked : len(mask) + length + 1]
        found.append(by_token(reference, model, ids)[asked - 1 :])
    return torch.cat(found)


def kl(reference, model, tokenizer, text):
    return round(float(on_windows(reference, model, tokenizer, text).mean()), 5)


def further_scores(reference, model, tokenizer, text):
    given = reference, model, tokenizer
    scores = {
        "99th percentile": on_windows(*given, text).quantile(0.99),
        "8,000 tokens": on_windows(*given, text, LONG_WINDOWS, LONG_WINDOW).mean(),
        "own replies": on_replies(*given).mean(),
    }
    return {name: round(float(score), 5) for name, score in scores.items()}
