"""Object detection with a feature pyramid."""

from .recipe import FPN

__all__ = ["FPN"]
