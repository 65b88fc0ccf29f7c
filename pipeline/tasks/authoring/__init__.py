"""Making a task from a fix commit."""
