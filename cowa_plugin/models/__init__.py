"""Backbones, the classifier built on them, and model serialization."""
