"""The tools that a model calls, and the loop that carries out its calls."""
