"""Datasets and domains, image decoding, and the views that methods train on."""
