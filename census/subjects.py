"""The model types that are counted."""

from dataclasses import dataclass
from typing import Any, Literal

import transformers
from transformers.models.auto import modeling_auto

from census.sizes import SPEECH_SIZES

Kind = Literal["causal", "vision", "encoder", "seq2seq", "speech"]

_AUTO_CLASSES: dict[Kind, str] = {
    "causal": "AutoModelForCausalLM",
    "vision": "AutoModelForImageTextToText",
    "encoder": "AutoModelForMaskedLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "speech": "AutoModelForSpeechSeq2Seq",
}
_ARCHITECTURES: dict[Kind, dict[str, str]] = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "vision": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "encoder": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "speech": modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
}


@dataclass(frozen=True, order=True)
class Subject:
    """A type that transformers lists under several kinds is a subject in each."""

    kind: Kind
    model_type: str

    def __str__(self) -> str:
        return f"{self.model_type} ({self.kind})"

    @property
    def settings(self) -> dict[str, Any]:
        """Types that come in both kinds are made causal by their sizes."""
        if self.kind == "speech":
            return SPEECH_SIZES.get(self.model_type, {})
        is_both = self.kind == "encoder" and self.model_type in _ARCHITECTURES["causal"]
        return {"is_decoder": False, "causal": False} if is_both else {}

    @property
    def auto_class(self) -> Any:
        return getattr(transformers, _AUTO_CLASSES[self.kind])


def all_subjects() -> list[Subject]:
    return sorted(Subject(kind, name) for kind, names in _ARCHITECTURES.items() for name in names)
