"""kvgate's extension of LMCache 0.5.7, which runs inside `lmcache server` and inside vLLM.

It is in the server because only the server knows a prompt's tokens, what RAM holds and how long
the queue to S3 is. The gateway contributes what only it knows: what a prefill costs right now.

Only `server`, `adapters` and `connector` import LMCache, so the simulated engine and the tests run
the other modules unchanged.
"""
