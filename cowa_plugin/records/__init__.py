"""The output files that commands write and reports read. This package does not import torch."""
