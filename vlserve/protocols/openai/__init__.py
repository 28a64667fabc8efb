"""OpenAI's chat and completions, with vLLM's extensions."""
