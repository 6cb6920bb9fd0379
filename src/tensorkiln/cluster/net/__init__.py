"""Addresses, ports, authenticated connections and the messages on them."""
