"""Checks that programs and stored data from every earlier release still work.

`releases/VERSION/` holds what `record.py` recorded from that release's own code. Never edit it.

- `test_interface.py` runs each probe in `probes/` against today's product. A probe lists facts, one
  a line. Every line that the release gave must still be there, and new lines are allowed.
- `test_formats.py` gives today's product the files and Redis keys that the release wrote.
- `test_chunks.py` gives it their disk tiers. That of 0.2.0 is in `samples-0.2.0/`.

These tests use only the command line, HTTP, Redis and documented Python, so that internal modules
may move. They never compare the wording of a message.

Three more samples lie beside the tests that read them:

- `tests/gateway/config/format-1.yaml` has the shorthand that kvgate.yaml allows.
- `tests/engines/cache/manifest-format-1.json` is a manifest, with its name in a bucket.
- `tests/gateway/kv/format-1.safetensors` is a KV capture.

Two error codes are not probed: `request_timeout` takes 60 s to provoke, and `internal_error` takes
a bug.
"""
