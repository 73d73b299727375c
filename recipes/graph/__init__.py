"""Graph classification."""

from .recipe import Graph

__all__ = ["Graph"]
