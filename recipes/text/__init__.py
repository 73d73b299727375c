"""Text classification."""

from .recipe import Text

__all__ = ["Text"]
