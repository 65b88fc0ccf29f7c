"""Actors. Each works in its own sandbox until it claims to be done."""
