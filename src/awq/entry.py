"""`python -m awq.entry`: llm-awq's command line."""

import logging
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel

from awq._applying import Applied
from awq._arguments import logger, needs_remote_code, scheme_of, scheme_of_config
from awq._flags import parse, prepare_output, require_model
from awq._search_cache import SearchCache, read_cache, write_cache
from awq._tasks import current_names, with_old_keys
from awq.quantize.pre_quant import apply_awq, of_language_model, search_in_cache
from awq.quantize.quantizer import (
    check_rounding,
    pack_blocks,
    pseudo_quantize_model_weight,
    real_quantize_model_weight,
    round_blocks,
)
from awq.quantize.smooth import get_smooth_scale
from saliq.core.devices import explain_out_of_memory
from saliq.core.errors import ModelError, OutputError, SaliqError, SettingsError
from saliq.core.files import write_atomically, write_json
from saliq.core.text import printable
from saliq.evaluation.harness import Harness, results_table
from saliq.evaluation.tasks import WIKITEXT, scoring_tokenizer, task_names
from saliq.evaluation.wikitext import perplexity, wikitext_test
from saliq.layers.activations import fold_activation_scales
from saliq.runtime.dtypes import native_dtype
from saliq.runtime.loading import SavedModel
from saliq.runtime.offload import default_folder
from saliq.runtime.placement import Placement, spread

_SAMPLES, _SEQ_LEN = 128, 512
_INTERRUPTED = 130
_NO_SEARCH = SearchCache([], [])


def _save_tensors(tensors: dict[str, torch.Tensor], path: Path) -> None:
    def write(unfinished: Path) -> None:
        with unfinished.open("wb") as file:
            torch.save(tensors, file)

    try:
        write_atomically(path, write)
    except (OSError, RuntimeError) as error:  # torch reports a full disk as the second.
        raise OutputError(f"{path} cannot be written: {error}") from error


def _smooth(flags: Namespace) -> None:
    if Path(flags.act_scale_path).expanduser().exists():
        print(f"{flags.act_scale_path} exists, and is kept.")
        return
    root, path = require_model(flags), prepare_output(flags.act_scale_path)
    _save_tensors(get_smooth_scale(root, flags.media_path), path)
    print(f"Activation scales saved at {flags.act_scale_path}")


def _search(flags: Namespace, saved: SavedModel) -> None:
    path = prepare_output(flags.dump_awq)
    scheme = scheme_of(flags.w_bit, not flags.no_zero_point, flags.q_group_size)
    with search_in_cache(
        saved.folder,
        max_memory=flags.max_memory,
        bits=scheme.bits,
        group_size=scheme.group_size,
        symmetric=scheme.symmetric,
        samples=_SAMPLES,
        seq_len=_SEQ_LEN,
        trust_remote_code=saved.trust_remote_code,
    ) as found:
        write_cache(path, SearchCache.parse(found))
    print(f"AWQ results saved at {flags.dump_awq}")


def _scorer(flags: Namespace, saved: SavedModel) -> Callable[[PreTrainedModel], None]:
    """Checks the tasks, and fetches WikiText-2, before any weight is read."""
    names, tokenizer = task_names(flags.tasks), scoring_tokenizer(saved)
    output = prepare_output(flags.output_path) if flags.output_path else None
    text = wikitext_test() if names == [WIKITEXT] else ""
    harness = None if text else Harness(current_names(names), flags.batch_size, flags.num_fewshot)

    def score(model: PreTrainedModel) -> None:
        results: dict[str, Any]
        with explain_out_of_memory("scoring"):
            if harness is None:
                results = {"ppl": perplexity(model, tokenizer, text).perplexity}
                print(results["ppl"])
            else:
                results = harness.run(model, tokenizer)
                results["config"]["model"] = flags.model_path
                print(printable(results_table(results)))
                results = with_old_keys(results, names)
        if output is not None:
            write_json(output, results)

    return score


def _load_placed(flags: Namespace, saved: SavedModel, placement: Placement) -> PreTrainedModel:
    dtype = native_dtype(getattr(torch, flags.dtype), placement.main_device())
    return saved.load_folder(dtype, placement)


def _q_config(flags: Namespace) -> dict[str, Any]:
    return {"zero_point": not flags.no_zero_point, "q_group_size": flags.q_group_size}


def _in_memory(flags: Namespace, saved: SavedModel, cache: SearchCache) -> Any:
    """The model on the CPU, with the search applied and rounded, as far as the flags ask."""
    model = saved.load_folder(getattr(torch, flags.dtype), torch.device("cpu"))
    apply_awq(model, cache.as_dict())
    if flags.w_bit is not None:
        is_real = flags.q_backend == "real"
        quantize = real_quantize_model_weight if is_real else pseudo_quantize_model_weight
        quantize(model, flags.w_bit, _q_config(flags))
    return model


def _dump(flags: Namespace, saved: SavedModel, cache: SearchCache, place: Path) -> None:
    """A file of packed weights or a folder of rounded ones, by the backend."""
    scheme, is_real = scheme_of_config(flags.w_bit, _q_config(flags)), flags.q_backend == "real"
    rounded = partial(pack_blocks if is_real else round_blocks, scheme=scheme)
    dtype = getattr(torch, flags.dtype)
    applied = Applied.open(saved.folder, saved.trust_remote_code, dtype, cache, rounded)
    if applied is None:
        logger.warning("Its blocks cannot be taken one by one, so the whole model is in memory.")
        model = _in_memory(flags, saved, cache)
        if is_real:
            _save_tensors(model.state_dict(), place)
        else:
            fold_activation_scales(model)
            model.save_pretrained(place)
    elif is_real:
        skeleton = applied.source.build(applied.source.stored_config)
        real_quantize_model_weight(skeleton, flags.w_bit, _q_config(flags), init_only=True)
        applied.save_state_dict(place)
    else:
        check_rounding(applied.source.model, scheme)
        applied.save_folder(place)


def _for_scoring(
    flags: Namespace, saved: SavedModel, cache: SearchCache, placement: Placement, dump: Path | None
) -> PreTrainedModel:
    trusted = saved.trust_remote_code
    if dump is not None:
        stored = SavedModel(dump, trusted, saved.folder if dump.is_file() else None)
        return _load_placed(flags, stored, placement)
    if flags.q_backend == "fake" or flags.w_bit is None:
        model = _in_memory(flags, saved, cache)
        model.to(native_dtype(model.dtype, placement.main_device()))
        spread(model, placement)
        return model
    # By way of a file, so that it is placed and run as `--load_quant` would.
    default_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=default_folder(), ignore_cleanup_errors=True) as scratch:
        _dump(flags, saved, cache, file := Path(scratch, "packed-v2.pt"))
        return _for_scoring(flags, saved, cache, placement, file)


def _convert_and_score(flags: Namespace, saved: SavedModel) -> None:
    placement = Placement("auto", flags.max_memory)
    placement.main_device()
    score = _scorer(flags, saved) if flags.tasks is not None else None
    packed_file = prepare_output(flags.dump_quant) if flags.dump_quant else None
    fake_folder = prepare_output(flags.dump_fake, is_folder=True) if flags.dump_fake else None
    if fake_folder and fake_folder.resolve() in (saved.root.resolve(), saved.folder.resolve()):
        raise OutputError(f"{fake_folder} is the original, which is never modified.")
    if saved.scheme is not None:
        model = _load_placed(flags, saved, placement)
    else:
        cache = read_cache(Path(flags.load_awq).expanduser()) if flags.load_awq else _NO_SEARCH
        if dump := packed_file or fake_folder:
            _dump(flags, saved, of_language_model(cache), dump)
            what = "Quantized" if packed_file else "Pseudo-quantized"
            print(f"{what} model saved at {flags.dump_quant or flags.dump_fake}")
        if dump and not score:
            return
        model = _for_scoring(flags, saved, of_language_model(cache), placement, dump)
    if score:
        score(model)


def _open_packed(flags: Namespace, root: Path, trusted: bool) -> SavedModel:
    if not (file := Path(flags.load_quant).expanduser()).is_file():
        raise ModelError(f"No such file: {file}")
    saved = SavedModel(file, trusted, root)
    if saved.scheme is None:
        raise ModelError(f"{file} holds no packed weights.")
    if flags.q_group_size > 0 and (size := saved.scheme.group_size) not in (flags.q_group_size, -1):
        raise SettingsError(f"{file} has the group size {size}, not {flags.q_group_size}.")
    return saved


def _open(flags: Namespace) -> SavedModel:
    root = require_model(flags)
    trusted = needs_remote_code(root)
    if flags.load_quant:
        return _open_packed(flags, root, trusted)
    saved = SavedModel(root, trusted)
    if saved.scheme is not None and (flags.w_bit or flags.load_awq):
        raise ModelError(f"{root} is already quantized. Start from the original model.")
    return saved


def run(arguments: Sequence[str] | None = None) -> None:
    flags = parse(arguments)
    if flags.smooth_scale:
        _smooth(flags)
        if not flags.dump_awq and not flags.dump_quant:
            return
    if flags.dump_awq and Path(flags.dump_awq).expanduser().is_file():
        print(f"{flags.dump_awq} exists, so there is nothing to do.")
    elif flags.run_awq:
        _search(flags, _open(flags))
    else:
        _convert_and_score(flags, _open(flags))


def _set_up_output() -> None:
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    logging.getLogger("saliq").addHandler(logging.StreamHandler())


def main() -> None:
    _set_up_output()
    try:
        run()
    except SaliqError as error:
        sys.exit(f"Error: {printable(str(error))}")
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)


if __name__ == "__main__":
    main()
