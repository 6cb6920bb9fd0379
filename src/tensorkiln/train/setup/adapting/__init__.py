"""Adapts preprocessing layers over all training rows."""
