"""kvgate's KV tiers, which run inside `lmcache server` or inside vLLM's own offload.

They run there because only that process knows a prompt's tokens, what RAM holds and how long the
queue to S3 is. The gateway contributes what only it knows: what a prefill costs right now.

A "store" is the disk tier's folder or the S3 bucket, and an "object" is one stored chunk of KV.
`server`, `adapters`, `connector` and `worker` extend LMCache 0.5.7, and the three `offload` modules
extend vLLM. The simulated engine and the tests run the other modules unchanged.
"""
