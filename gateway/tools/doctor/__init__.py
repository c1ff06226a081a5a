"""The checks that `kvgate doctor` runs."""
