"""Counts requests and tokens by key, model and day, on disk and across gateways."""
