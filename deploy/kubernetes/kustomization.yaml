# Copy secrets.env.example to secrets.env, fill it in, set the images and the settings below,
# and run `kubectl apply -k .`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kvgate
resources: [namespace.yaml, gateway.yaml, workers.yaml, redis.yaml, network-policy.yaml]

images:
  - {name: kvgate, newName: registry.example.com/kvgate, newTag: 0.3.0}
  - {name: kvgate-gpu, newName: registry.example.com/kvgate-gpu, newTag: 0.3.0}

secretGenerator:
  - {name: secrets, envs: [secrets.env]}

configMapGenerator:
  - name: gateway
    literals:
      - KVGATE_SERVICE_DISCOVERY=dns
      - KVGATE_STATIC_BACKENDS=http://workers:8000
      - KVGATE_DATA_DIR=/data
      - KVGATE_REDIS_URL=redis://redis:6379
      - KVGATE_LOG_FORMAT=json
      - KVGATE_DRAIN_TIMEOUT=100
  - name: workers
    literals:
      - KVGATE_MODEL=Qwen/Qwen3-8B
      - KVGATE_ENGINE_ARGS=--max-model-len 16384 --enable-auto-tool-choice --tool-call-parser hermes
      - KVGATE_CACHE_RAM=16
      # - KVGATE_S3_URL=s3://BUCKET.s3.REGION.amazonaws.com
      - KVGATE_LOG_FORMAT=json
      - KVGATE_DRAIN_TIMEOUT=100
