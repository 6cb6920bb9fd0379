"""`tensorkiln run`: any script, on every node."""
