"""Runs graph-and-session programs: alone, or with variables on parameter servers."""
