"""What a Python actor and a Python critic share."""
