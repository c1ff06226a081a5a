"""What the commands do beside serving, and how they call a running gateway."""
