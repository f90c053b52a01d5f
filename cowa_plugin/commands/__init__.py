"""The commands for user-provided models and images: `cowa train`, `adapt`, `predict` and `export`."""
