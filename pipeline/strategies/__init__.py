"""Strategies: who acts, who judges, and which state is submitted."""
