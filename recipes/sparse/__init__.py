"""Semantic segmentation of point clouds."""

from .recipe import Sparse

__all__ = ["Sparse"]
