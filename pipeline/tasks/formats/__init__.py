"""One module for each task format, from a row or a folder to a task and its key."""
