"""The one writer of results, for `quantize` and for `convert`."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from saliq.conversion import joined_experts, llama_cpp
from saliq.conversion.contents import Tally, most_common_scheme
from saliq.conversion.fit_check import check_fit
from saliq.conversion.layer_map import LayerMap
from saliq.conversion.packed import PackedCheckpoint
from saliq.conversion.preview import Preview, float_config, preview
from saliq.conversion.shard_files import joining_bytes
from saliq.conversion.staging import Staging, Unit
from saliq.conversion.state_dict_file import write_state_dict
from saliq.conversion.tensors import Dequantized, Repacked, divisor_keys, expected_divisors
from saliq.core.errors import SettingsError
from saliq.core.files import sync
from saliq.core.names import CONFIG_FILE, MODELFILE, PROJECTOR_FILE
from saliq.formats.format import Format, Rounding
from saliq.formats.quant_config import ENTRY_KEY
from saliq.formats.registry import GGUF
from saliq.hf.config import read_config

DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}


class Writer:
    """Making one raises all that could refuse the result, before anything is written.

    `side_files` go beside the weights, by their names. `shards` are files of `packed` that hold
    every layer just as the `format` has it, and go into the result as they are. `dtype` names the
    type of a dense model's weights, if it is not to be the model's own. `mix` is the one that the
    types of a GGUF file were chosen for.
    """

    def __init__(
        self,
        packed: PackedCheckpoint,
        layer_map: LayerMap,
        format: Format,
        side_files: Mapping[str, Path],
        *,
        shards: Sequence[Path] = (),
        target: str | None = None,
        dtype: str | None = None,
        mix: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        self.packed, self.layer_map, self.format = packed, layer_map, format
        self._side_files, self._shards, self._dtype_asked = side_files, shards, dtype
        self._mix, self._dtype = mix, dtype or self._model_dtype()
        within = f"{packed.folder}{os.sep}"  # Notes are kept in a record, which gets published.
        self.notes = [
            f"{text.removeprefix(within)} The tensors decide." for text in packed.contradictions()
        ]
        self.schemes, rounding = (
            (packed.schemes, Rounding()) if shards else check_fit(packed, format)
        )
        self.scheme = most_common_scheme(packed.layers, self.schemes)
        self.notes += format.check_layers(packed.layers, self.schemes)
        self.losses = format.losses(rounding)

        moved = set(shards)
        written = {k: info for k, info in packed.checkpoint.tensors.items() if info.file in moved}
        self._tally = Tally.of(written, packed.packed_keys)
        self._units: Iterable[Unit] = ()
        self._gguf = None
        if format.is_float:
            cast_all = bool(dtype) or packed.format is GGUF  # Its other tensors are float32.
            self._units = Dequantized(packed, layer_map, DTYPES[self._dtype], cast_all)
            self.losses += self._units.losses()
        elif format is not GGUF:
            self._units = Repacked(packed, layer_map, format, target, self.schemes, written)
        else:
            model = layer_map.model
            config = model.config if model else read_config(packed.folder, trust_remote_code)
            self._gguf = llama_cpp.gguf_file(config, packed.folder, side_files, trust_remote_code)
            self.notes += self._gguf.notes
            if divisors := divisor_keys(packed):
                raise SettingsError(f"GGUF has no place for {divisors[0]}.")

        self.preview: Preview | None = None
        if format.has_entry:
            self.preview = preview(packed, layer_map, format, self.schemes, target)
            if not shards:  # Those were solved for a format that was checked then.
                self.preview.check(format, target)
        self.notes += self._remarks(rounding)

    def _model_dtype(self) -> str:
        config = self.packed.location.config
        named = str(config.get("dtype") or config.get("torch_dtype"))
        return named if named in DTYPES else "float16"

    def _remarks(self, rounding: Rounding) -> Iterator[str]:
        layer_map = self.layer_map
        if layer_map.model is None:
            yield (
                "This model is not one of transformers' own, so its layers were judged by their "
                "names and shapes alone. With --trust-remote-code, its code is asked."
            )
        if self.scheme.group_size != self.packed.scheme.group_size:
            yield (
                f"Each row's step and zero point are stored for every {self.scheme.group_size} "
                "inputs, since on a CPU gptqmodel ignores a whole row's zero point."
            )
        yield from self.format.rounding_notes(rounding)
        has_floats = any(".layers." in name or ".h." in name for name in layer_map.floats)
        if self.format.partial_block_note and (
            has_floats or layer_map.experts or layer_map.transposed
        ):
            yield self.format.partial_block_note

    def least_bytes(self) -> int:
        """What writing the weights will take on disk, at the least."""
        packed, size = self.packed, self.packed.size()
        bits = 8 * DTYPES[self._dtype].itemsize if self.format.is_float else min(packed.widths)
        weights = int(size["packed_weights"] * bits / 8 + size["float_weights"])
        return weights + (0 if self.format.suffix else joining_bytes(weights))

    def _counted_units(self) -> Iterator[Unit]:
        floats, divisors = set(self.packed.float_keys), expected_divisors(self.packed)
        for name, tensors in self._units:
            for key, tensor in tensors.items():
                is_packed = key not in floats and name not in floats and key not in divisors
                self._tally.add(tensor.numel(), tensor.nbytes, is_packed=is_packed)
            yield name, tensors

    @property
    def has_projector(self) -> bool:
        """Whether a vision tower goes in a file of its own."""
        return self._gguf is not None and self._gguf.has_projector

    def write_file(self, path: Path, projector: Path | None = None) -> None:
        """The weights of a format that has them in one file."""
        if self._gguf:
            contents = self.packed, self.layer_map, self.schemes
            label = GGUF.label(self.scheme, self._mix)
            self._tally = self._gguf.write(path, projector, label, *contents)
        else:
            write_state_dict(path, self._counted_units(), self.layer_map)
        for written in filter(None, (path, projector)):
            sync(written)

    def modelfile(self, weights_name: str) -> str | None:
        """For Ollama, if it runs this format."""
        return self._gguf.modelfile.text(weights_name) if self._gguf else None

    def modelfile_notes(self) -> list[str]:
        return self._gguf.modelfile.notes if self._gguf else []

    def write_folder(self, staging: Staging) -> None:
        format, config = self.format, self._config()
        # Without an index, vLLM would take a draft's own file for more of the model's weights.
        indexed = any(
            name.endswith(".safetensors") and "/" not in name for name in self._side_files
        )
        if format.suffix:
            name = format.file_name(self.scheme, self._mix)
            projector = staging.place(PROJECTOR_FILE) if self.has_projector else None
            self.write_file(staging.place(name), projector)
            if modelfile := self.modelfile(name):
                staging.add_text(MODELFILE, modelfile)
        elif joined_experts.are_joined(config, format, self.schemes):
            staging.add_weights(
                joined_experts.joined(self._counted_units(), format), indexed=indexed
            )
        else:
            staging.add_weights(self._counted_units(), self._shards, indexed)
        if format.entry_file:
            staging.add_json(format.entry_file, config[ENTRY_KEY])
        staging.add_json(CONFIG_FILE, config)
        staging.add_copies(self._side_files)

    def _config(self) -> dict[str, Any]:
        if self.preview is not None:
            return self.preview.config
        config = float_config(self.packed, self.layer_map)
        if self._dtype_asked:
            config.pop("torch_dtype", None)
            config["dtype"] = self._dtype
        return config

    def size(self) -> dict[str, Any]:
        """Of what has been written."""
        return self._tally.summary(self.packed.layers)

    def verdicts(self) -> dict[str, dict[str, Any]] | None:
        return self.preview.verdicts() if self.preview else None
