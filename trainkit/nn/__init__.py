"""Modules: synchronised BatchNorm and feature capture."""
