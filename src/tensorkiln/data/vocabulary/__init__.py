"""Counts, reads and stores vocabularies and word vectors."""
