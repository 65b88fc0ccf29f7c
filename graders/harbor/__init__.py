"""Grading Harbor tasks, whose verifier shares the agent's sandbox or has one of its own."""
