"""Child processes: starting and ending them, their logs, and restart delays."""
