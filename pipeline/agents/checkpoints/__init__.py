"""Keeps a trial as it goes, so that after an interruption it goes on where it was.

Each reply, command, fork and snapshot is a step, and its result is logged with the clock and the spend.
A trial that is continued runs its strategy from the top, and gets the logged results at once, with no
model and no sandbox. That brings back every conversation and variable, in other people's code too.
Where the log ends, the sandboxes that are still open are made again from their saved files.
"""
