"""The checks of `kvgate doctor`."""
