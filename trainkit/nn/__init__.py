"""Layers and hooks: synchronised BatchNorm, and capturing features from inside a forward call."""
