"""KV tiers under the GPU, through LMCache: RAM, local disk and S3."""
