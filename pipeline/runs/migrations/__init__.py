"""The only code that knows what earlier releases stored. Format 1 is from 0.1.0, and format 2 from 0.2.0.

A command that writes to an old folder first upgrades it, once: see `folder`. A command that only reads
changes nothing, so `records` converts each record as it is read.
"""
