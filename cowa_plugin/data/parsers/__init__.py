"""Parsers for users' text files: image lists, tables, class names, labels and class priors."""
