"""Export a model to formats that run without this package, and verify each export."""
