from pathlib import Path

import pytest
import yaml

from engines.vllm.secret_flags import without_secrets

SERVE = ["vllm", "serve", "m"]
FILE = Path("worker.yaml")


def test_an_ordinary_command_is_unchanged():
    command = [*SERVE, "--hf-overrides", '{"eos_token": 1, "path": "/run/secrets/a", "b": 2}']
    assert (without_secrets(command, FILE), FILE.exists()) == (tuple(command), False)


def test_flags_with_secrets_move_to_a_private_file_after_the_users_own():
    Path("mine.yaml").write_text("otlp-traces-endpoint: old\nseed: 1\n")
    flags = ["--config", "mine.yaml", "--dtype=auto", "--otlp-traces-endpoint=http://a:b@c"]
    flags += ["--model-loader-extra-config.uri", "u"]
    flags += ["--model-loader-extra-config.s3_secret_access_key", "0123"]
    assert list(without_secrets([*SERVE, *flags], FILE)) == [
        *SERVE,
        "--config",
        str(FILE),
        "--dtype=auto",
    ]
    assert FILE.stat().st_mode & 0o777 == 0o600
    assert list(yaml.safe_load(FILE.read_text()).items()) == [
        ("seed", 1),
        ("otlp-traces-endpoint", ["http://a:b@c"]),
        ("model-loader-extra-config.uri", ["u"]),
        ("model-loader-extra-config.s3_secret_access_key", ["0123"]),
    ]


@pytest.mark.parametrize("name", ["token", "passwd", "credentials", "api_key"])
def test_a_secret_is_known_by_any_usual_name(name):
    assert "0123" not in str(
        without_secrets([*SERVE, "--additional-config", f'{{"{name}": "0123"}}'], FILE)
    )
