"""What a file in a model's folder is, as far as its name tells. Names are relative, with `/`."""

import functools
import re
from fnmatch import translate
from pathlib import PurePosixPath

from saliq.core.names import CONFIG_FILE, MODELFILE

STAGES_FILE = "modules.json"  # sentence-transformers' list of what follows the model
# Not weights, despite the suffix: transformers will not load Qwen's Omni models without them.
VOICES = "spk_dict.pt"
MISTRAL_PARAMS = "params.json"
VILA_PARTS = ("llm", "vision_tower", "mm_projector")

PROCESSOR_CONFIGS = (
    *("preprocessor_config.json", "processor_config.json"),
    *("video_preprocessor_config.json", "audio_tokenizer_config.json"),
)
# What transformers' own tokenizers, mistral-common and tiktoken look for.
TOKENIZER_PARTS = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "tokenizer.model.v[0-9]", "tokenizer.model.v[0-9]m[0-9]"),
    *("tekken.json", "tekken_[0-9]*[0-9].json", "tiktoken.model", "*.tiktoken"),
    *("vocab.json", "vocab.txt", "merges.txt", "spiece.model", "spm.model", "spm_char.model"),
    *("sentencepiece.model", "sentencepiece.bpe.model", "source.spm", "target.spm"),
    *("bpe.codes", "byte_maps.json", "dict.txt", "emoji.json", "entity_vocab.json"),
    *("normalizer.json", "prophetnet.tokenizer", "target_vocab.json", "vocab-src.json"),
    *("vocab-tgt.json", "word_pronunciation.json", "word_shape.json"),
    *("chat_template.json", "*chat_template*.jinja", "additional_chat_templates/*.jinja"),
)
LOADED_BY_NAME = (
    *TOKENIZER_PARTS,
    *PROCESSOR_CONFIGS,
    *("generation_config.json", VOICES),
    *("custom_generate/generate.py", "custom_generate/requirements.txt"),
    *("*tool*_parser*.py", "*reasoning_parser.py"),  # plugins for vLLM
    *(STAGES_FILE, "config_sentence_transformers.json", "sentence_*_config.json"),
)
STAGE_PARTS = (
    *(CONFIG_FILE, "router_config.json", "sentence_*_config.json"),
    *("cnn_config.json", "lstm_config.json", "model.safetensors", "pytorch_model.bin"),
    *TOKENIZER_PARTS,
    *PROCESSOR_CONFIGS,
)
WEIGHTS = (
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model-*-of-*.bin", "pytorch_model.bin.index.json"),
)
# No mention in a model's code or settings makes these part of it.
_OF_TRAINING = (
    *("*.jsonl", "*.csv", "*.tsv", "*.parquet", "*.arrow", "*.log", "*tfevents*"),
    *("optimizer*", "scheduler.pt", "scaler.pt", "rng_state*", "training_args*", "trainer_*"),
    *("train_results.json", "eval_results.json", "all_results.json"),
)
_FOLDERS_OF_TRAINING = ("*checkpoint*", "global_step*", "wandb", "runs", "logs", "__pycache__")

_TEXT = r"(\.(md|txt|rst))?"
_LANGUAGE = r"([._-][a-z]{2}([_-](cn|tw|br|hans|hant))?)?"
_CARD = re.compile(rf"(readme|model_?card){_LANGUAGE}{_TEXT}|modelcard\.json", re.IGNORECASE)
_LEGAL_WORD = (
    r"(licen[cs]es?|notices?|copying|copyright|patents|eula|use[ _-]policy|terms[ _-]of[ _-]use)"
)
_PLAINLY_LEGAL = re.compile(
    r"((model|code|weights|acceptable|prohibited|third[ _-]party)[ _-])?"
    rf"{_LEGAL_WORD}([ ._-](model|code|weights|agreement|apache|mit))?(\.(md|txt|rst|pdf))?"
    r"|.*(community|model)[ _-]licen[cs]e.*\.pdf|.*licen[cs]e[ _-]agreement.*\.pdf",
    re.IGNORECASE,
)
_PERHAPS_LEGAL = re.compile(rf"(?<![a-z]){_LEGAL_WORD}(?![a-z])", re.IGNORECASE)

# What another tokenizer replaces.
VOCABULARIES = ("tokenizer.*", "vocab.*", "spiece.model", "sentencepiece*", "tekken.json")
TOKENIZER_FILES = (
    *VOCABULARIES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("chat_template.jinja", "additional_chat_templates/*"),
)


@functools.cache
def _compiled(patterns: tuple[str, ...], depth: int) -> re.Pattern[str]:
    return re.compile("|".join(translate(p) for p in patterns if p.count("/") == depth))


def matches(name: str, patterns: tuple[str, ...]) -> bool:
    """As in a shell, a wildcard stays within one folder."""
    return bool(name and _compiled(patterns, name.count("/")).fullmatch(name))


def within_part(name: str) -> str:
    """Without the folder of a VILA checkpoint's part."""
    top, _, rest = name.partition("/")
    return rest if top in VILA_PARTS and rest else name


def is_inside(name: str) -> bool:
    """Whether a name that some file gave stays in its folder, on any system."""
    parts = name.split("/")
    return not re.search(r"[\0\\]|^[a-zA-Z]:", name) and not {"", ".", ".."}.intersection(parts)


def is_hidden(name: str) -> bool:
    return any(part.startswith(".") for part in name.split("/"))


def is_of_training(name: str) -> bool:
    *folders, file = name.split("/")
    return matches(file, _OF_TRAINING) or any(matches(f, _FOLDERS_OF_TRAINING) for f in folders)


def is_card(name: str) -> bool:
    return bool(_CARD.fullmatch(name))


def is_plainly_legal(name: str) -> bool:
    return "/" not in name and bool(_PLAINLY_LEGAL.fullmatch(name))


def is_perhaps_legal(name: str) -> bool:
    """Such as `LICENSE.DeepSeek`, but also `license_keys.txt`: only the text can tell."""
    path = PurePosixPath(name)
    if len(path.parts) > 1 and path.parent.name.lower() != "licenses":
        return False
    is_data = path.suffix.islower() and path.suffix not in (".md", ".txt", ".rst")
    return bool(_PERHAPS_LEGAL.search(name)) and not is_data


def is_document(name: str) -> bool:
    """For people to read or edit, in any folder. It may change without making another model."""
    file = name.rpartition("/")[2]
    return file == MODELFILE or is_card(file) or is_plainly_legal(file) or is_perhaps_legal(name)
