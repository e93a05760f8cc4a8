"""saliq's products inside vLLM, for `vllm serve MODEL --quantization saliq`."""

import logging

NAME = "saliq"


def register() -> None:
    """vLLM calls this in each of its processes, whether or not it was asked for saliq."""
    try:
        from vllm.model_executor.layers.quantization import register_quantization_config

        from saliq.vllm.quantization import SaliqConfig
    except ImportError as error:
        logger = logging.getLogger(__name__)
        logger.warning("This vLLM cannot take `--quantization %s` (%s).", NAME, error)
    else:
        register_quantization_config(NAME)(SaliqConfig)
