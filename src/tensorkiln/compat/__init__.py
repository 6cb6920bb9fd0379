"""Offers the names of the old frameworks, so that their programs change only their import lines."""
