"""Decides whether a call continues the run in its folder."""
