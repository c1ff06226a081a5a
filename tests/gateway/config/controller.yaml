kvcached:
  kvcached_gpu_utilization: 0.9
router:
  enable_router: true
  router_port: 8123
  router_host: localhost
sleep_manager:
  auto_sleep_enabled: true
  idle_threshold_seconds: 120
  min_sleep_duration: 20
launch_delay_seconds: 5
instances:
  - name: first
    model: org/model
    using_venv: true
    venv_path: /opt/elastic
    kvcached_env: [ENABLE_KVCACHED=true, KVCACHED_AUTOPATCH=1]
    engine_env:
      - VLLM_USE_V1=1
      - VLLM_ATTENTION_BACKEND=FLASH_ATTN
      - CUDA_VISIBLE_DEVICES=3
    engine_args:
      - --disable-log-requests
      - --port=9001
      - --max-model-len 2048
  - name: second
    model: org/model
    engine_args: [--gpu-memory-utilization 0.3]
  - name: third
    model: org/other
    engine: sglang
