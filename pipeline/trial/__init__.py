"""One trial: prepare, validate, solve, grade. It reads from top to bottom in trial.py."""
