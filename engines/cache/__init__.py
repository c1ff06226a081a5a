"""The KV tiers, which keep KV outside the GPU: in RAM, on disk and in S3.

A "store" is the disk tier's folder or the S3 tier's bucket. The "plugin" is kvgate's code in
plugin/, which runs inside vLLM or LMCache's server and moves the chunks.
"""
