"""Runs files of requests, for `kvgate batch` and for OpenAI's Files and Batches API.

Both read their input into a `Spool`, a sorted copy on disk. The `Runner` then sends each request
that has no result yet. `file_job` does this for the command, and `api_job` for the API. In the
gateway, `store` keeps the API's files and batches, and `jobs` starts a process for each batch.
"""
