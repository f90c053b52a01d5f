"""The training loop, its input pipelines and its device."""
