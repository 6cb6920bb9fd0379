"""Decodes images, with the same operations in training and in the export."""
