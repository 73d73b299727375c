"""Finds hangs and failures, reports them once for the whole job, and ends it. Start with monitor.py."""
