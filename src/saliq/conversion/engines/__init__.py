"""What stock transformers and vLLM would make of a checkpoint, judged from its headers."""

from saliq.conversion.contents import Contents
from saliq.conversion.engines import rules, transformers_rules, vllm_rules
from saliq.conversion.engines.rules import EngineCheck, Finding
from saliq.conversion.layer_map import LayerMap

__all__ = ["Finding", "examine"]

_RULES = {"transformers": transformers_rules.RULES, "vllm": vllm_rules.RULES}


def examine(packed: Contents, layer_map: LayerMap) -> dict[str, list[Finding]]:
    """The findings for each engine."""
    checks = {engine: EngineCheck(packed, layer_map, engine) for engine in _RULES}
    if dialect := packed.declared.dialect if packed.declared else packed.format.dialect:
        return {engine: [*rules.in_dialect(checks[engine], dialect)] for engine in _RULES}
    found = {
        engine: [finding for rule in own for finding in rule(checks[engine])]
        for engine, own in _RULES.items()
    }
    if not any(finding.fatal for finding in found["transformers"]):
        found["transformers"] += transformers_rules.needless_stop(checks["transformers"])
    return found
