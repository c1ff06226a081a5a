"""A simulated engine, for speed and for faults. Its figures are never a real engine's."""
