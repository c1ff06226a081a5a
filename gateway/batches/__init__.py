"""OpenAI's Files and Batches API: what it stores, and which gateway runs which batch."""
