"""Finds out whether a loss depends on how its batch is cut. Begin with cut_check.py."""
