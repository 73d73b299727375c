"""Fine-tuning a causal language model."""

from .recipe import LanguageModel

__all__ = ["LanguageModel"]
