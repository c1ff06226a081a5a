remote_url: "s3://kv.store.example"
remote_serde: "naive"
local_cpu: True
max_local_cpu_size: 2
save_decode_cache: True
extra_config:
  s3_region: "eu-west-3"
  disable_tls: True
  s3_num_io_threads: 320
  s3_prefer_http2: False
  s3_enable_s3express: False
  save_chunk_meta: False
  aws_access_key_id: "0123"
  aws_secret_access_key: "secret"
