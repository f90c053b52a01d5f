"""Importers for third-party checkpoints."""
