"""Synthetic training data for an unlabeled corpus: queries from a search log, a language model or the documents."""
