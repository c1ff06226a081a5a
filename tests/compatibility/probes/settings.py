"""Probes each setting: its default, its variable and its key in kvgate.yaml."""

import json
import os
from pathlib import Path
from unittest.mock import patch

from pydantic import SecretStr

from gateway.config import Settings

# Each setting has a value here that is not its default. True stands for a flag with no value.
FOR_ANY_GATEWAY = {
    "service_discovery": "dns",
    "backend_api_key": "backend-key",
    "workers": "3",
    "gpus": "0,1",
    "tensor_parallel_size": "2",
    "pipeline_parallel_size": "2",
    "gpu_memory_utilization": "0.5",
    "kvcached": True,
    "idle_sleep": "300",
    "sleep_level": "2",
    "min_awake": "1",
    "min_sleep": "5",
    "engine_command": "vllm-wrapper",
    "engine_args": "--max-model-len 4096",
    "engine_env": "NAME=value",
    "no_cache": True,
    "start_timeout": "60",
    "stall_timeout": "61",
    "aliases": "gpt-4=sim",
    "host": "localhost",
    "port": "0",
    "api_key": "client-key-0123456789",
    "open_metrics": True,
    "cors_origins": "https://a.example,https://b.example",
    "connection_file": "connection.json",
    "exit_after_idle": "62",
    "routing_logic": "roundrobin",
    "session_key": "x-user",
    "max_body_size": "8MiB",
    "max_requests": "11",
    "max_queue": "12",
    "max_queue_size": "16MiB",
    "queue_timeout": "63",
    "request_timeout": "64",
    "drain_timeout": "65",
    "log_dir": "logs",
    "log_level": "warning",
    "log_format": "json",
}
# These need an engine to launch, a server or a certificate, or they exclude one of the above.
FOR_SOME_GATEWAYS = {
    "model": "org/other",
    "served_model_name": "chat,assistant",
    "static_backends": "http://node2:8001",
    "static_models": "sim",
    "install_engine": True,
    "no_auth": True,
    "config": "empty.yaml",
    "ssl_certfile": "empty.pem",
    "ssl_keyfile": "empty.pem",
    "redis_url": "redis://node1:6379",
    "cache_ram": "1.5",
    "cache_dir": "kv",
    "cache_dir_size": "20",
    "s3_url": "s3://bucket.s3.example.com",
    "s3_size": "500",
    "s3_region": "eu-west-1",
    "s3_disable_tls": True,
    "s3_threads": "8",
    "cache_mode": "multiprocess",
    "cache_options": "chunk_size=512",
    "cache_force": True,
    "no_cache_verify": True,
}
VALUES = FOR_ANY_GATEWAY | FOR_SOME_GATEWAYS
# Settings are refused unless they name something to serve. Most are tried beside a model.
COMPANIONS = {
    "model": {},
    "static_backends": {},
    "static_models": {"static_backends": "http://node2:8001"},
    "ssl_keyfile": {"model": "org/model", "ssl_certfile": "empty.pem"},
}
# `kvgate serve --help` does not list these other spellings.
SYNONYMS = "--data-parallel-size 3 -dp 3 -tp 2 -pp 2 --static-aliases gpt-3=sim"


def every_flag():
    words = SYNONYMS.split()
    for name, value in FOR_ANY_GATEWAY.items():
        flag = "--engine-arg" if name == "engine_args" else f"--{name.replace('_', '-')}"
        words += [flag] if value is True else [flag, value]
    return words


def plain(value):
    """Return a setting's value with secrets revealed, and with 300 and 300.0 the same."""
    if isinstance(value, list):
        return [plain(member) for member in value]
    if isinstance(value, SecretStr):
        return value.get_secret_value()
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def shown(settings, name):
    return json.dumps(plain(getattr(settings, name)), default=str)


def spellings(_kvgate):
    Path("empty.yaml").write_text("version: 1\n")
    Path("empty.pem").touch()
    defaults = Settings(model="org/model")
    for name in Settings.model_fields.keys() - {"model"}:
        yield f"{name} defaults to {shown(defaults, name)}"

    for name, value in VALUES.items():
        given = COMPANIONS.get(name, {"model": "org/model"}) | {name: value}
        with patch.dict(os.environ, {f"KVGATE_{key.upper()}": str(given[key]) for key in given}):
            yield f"KVGATE_{name.upper()}={value} gives {shown(Settings(), name)}"
        if name != "config":
            Path("kvgate.yaml").write_text("".join(f"{key}: {given[key]}\n" for key in given))
            yield f"{name}: {value} gives {shown(Settings(config='kvgate.yaml'), name)}"

    with patch.dict(os.environ, VLLM_API_KEY="vllm-key"):
        yield f"VLLM_API_KEY=vllm-key gives {shown(Settings(model='org/model'), 'api_key')}"
