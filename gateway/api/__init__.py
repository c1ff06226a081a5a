"""Routes, the key check and error shapes."""
