"""The only code that knows the files of a run folder."""
