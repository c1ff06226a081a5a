"""What happens to a request before routing: the key check, limits and parsing."""
