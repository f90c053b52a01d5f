"""Accuracy with and without labels, the comparison with a baseline, and the deployment gate."""
