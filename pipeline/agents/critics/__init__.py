"""Critics. Each judges a claimed state in forks that are then thrown away."""
