"""Runs a file of requests through a gateway, for `kvgate batch`."""
