"""Recipes and what runs them: training, evaluation, feature extraction and verification."""
