"""Which workers are awake, given the requests that wait and the memory that is free."""
