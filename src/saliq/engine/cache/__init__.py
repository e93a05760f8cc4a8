"""The paged KV cache, as in vLLM (Kwon and others, 2023), and what later prompts reuse of it."""
