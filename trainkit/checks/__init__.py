"""`trainkit check`: looks for the silent bugs of an unchanged script.

hooks.py turns what the script does into events, and run.py hands them to each check. The ranks compare their evidence
through the store, so nothing here makes a collective, waits for another rank, or draws a random number.
"""
