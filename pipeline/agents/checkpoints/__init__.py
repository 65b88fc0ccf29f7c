"""Keeps a trial as it goes, so that after an interruption it goes on where it was.

Each reply, command, fork and snapshot is a step, and its result is logged with the clock and the spend.
A step is a checkpoint if every sandbox and snapshot that is open after it has been saved exactly.

A trial that is continued runs its strategy from the top, and gets the logged results at once, with no
model and no sandbox. That brings back every conversation and variable, in other people's code too. At the
last checkpoint its sandboxes are restored, and any later steps are given up. No command is ever run again to
rebuild a state.
"""
