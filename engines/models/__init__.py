"""A model's files, its config.json, and how much GPU memory it needs."""
