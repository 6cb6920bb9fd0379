"""The exchange between workers."""
