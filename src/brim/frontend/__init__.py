"""The one path that every request takes, from any protocol or from `LLM`."""
