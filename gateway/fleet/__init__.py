"""Which workers exist, and how they come and go."""
