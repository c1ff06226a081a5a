# A file in format 1, as users have stored it. Every later release must read it unchanged.
version: 1
port: 8080
api_key: 0123
max-body-size: 8MiB
redis_url:
stall_timeout: 300
aliases:
  gpt-4: chat
engine_args: --enforce-eager
engine_env:
  HF_HOME: /data/hf
models:
  - model: Qwen/Qwen3-32B
    served_model_name: chat
    gpus: [0, 1]
    tensor_parallel_size: 2
    engine_args:
      - --max-model-len 16384
      - --seed
      - 1
    engine_env:
      FLAG: no
  - model: intfloat/e5-small-v2
    workers: 1
    stall_timeout: 30
  - static_backends: http://node2:8001, http://node3:8001/v1
    backend_api_key: theirs
