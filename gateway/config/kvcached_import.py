"""Translates the YAML file of kvcached's controller into kvgate's settings."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, model_validator

from engines.errors import SetupError
from engines.vllm import flags as vllm_flags
from gateway.config.config_file import CONFIG_VERSION
from gateway.config.field_types import Pairs, Seconds, Words, explained
from gateway.config.yaml_file import read_yaml

# The import leaves out these flags, variables and keys, and tells the user why.
_DROPPED = {
    "--host": "workers listen on private sockets, behind the gateway",
    "--port": "workers listen on private sockets, behind the gateway",
    "--api-key": "set KVGATE_API_KEY for the gateway",
    "--disable-log-requests": "vLLM has removed it, and logs no requests by default",
    "VLLM_USE_V1": "vLLM no longer reads it",
    "VLLM_SERVER_DEV_MODE": "kvgate sets it",
    "KVCACHED_AUTOPATCH": "kvgate sets it",
    "VLLM_PORT": "several workers would compete for that port",
    "launch_delay_seconds": "workers on one GPU start one at a time",
    "check_interval_seconds": "kvgate uses a timer, and does not poll",
    "enable_router": "the gateway always runs",
    "wakeup_on_request": "a request always wakes its model",
    "name": "workers are named after their model",
}


class _Section(BaseModel, extra="allow", coerce_numbers_to_str=True):
    """A part of the controller's file. Unknown keys are kept, so that they can be reported."""

    @model_validator(mode="before")
    @classmethod
    def _without_empty_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {str(key): value for key, value in given.items() if value is not None}


class _Router(_Section):
    router_host: str = "localhost"
    router_port: int = Field(8080, ge=0, le=65535)


class _SleepManager(_Section):
    auto_sleep_enabled: bool = False
    idle_threshold_seconds: Seconds = 300
    min_sleep_duration: float = Field(60, ge=0, le=86400)


class _Instance(_Section):
    model: str
    engine: str = "vllm"
    using_venv: bool = False
    venv_path: str | None = None
    kvcached_env: Pairs = {}
    engine_env: Pairs = {}
    engine_args: Words = []


class _ControllerFile(_Section):
    kvcached: dict[str, str] = {}
    router: _Router = _Router()
    sleep_manager: _SleepManager = _SleepManager()
    instances: list[_Instance] = Field(min_length=1, max_length=256)


def convert(path: Path) -> tuple[dict[str, Any], list[str]]:
    """Return kvgate's settings, and a note on each thing that was dropped or changed."""
    with explained(f"{path}: ", "Is it a kvcached controller's file, with its indentation intact?"):
        file = _ControllerFile.model_validate(read_yaml(path))
    router, sleep = file.router, file.sleep_manager
    host = "127.0.0.1" if router.router_host == "localhost" else router.router_host
    config: dict[str, Any] = {"version": CONFIG_VERSION, "host": host, "port": router.router_port}
    sections = {"": file, "router: ": router, "sleep_manager: ": sleep}
    notes = [where + note for where, one in sections.items() for note in _dropped(one.model_extra)]
    notes.append(f"changed: the gateway listens only on {host}, and clients need the API key.")
    if sleep.auto_sleep_enabled:
        config.update(idle_sleep=sleep.idle_threshold_seconds, min_sleep=sleep.min_sleep_duration)
        notes.append(
            "sleep_manager: changed min_sleep_duration to min_sleep, which fails no request."
        )
    elif sleep.model_fields_set & {"idle_threshold_seconds", "min_sleep_duration"}:
        notes.append("sleep_manager: dropped the sleep times: auto_sleep_enabled is off.")

    common = {name.upper(): value for name, value in file.kvcached.items()}
    served: set[str] = set()
    models = []
    for number, instance in enumerate(file.instances, 1):
        label = str((instance.model_extra or {}).get("name") or f"instance{number}")
        if instance.engine.lower() != "vllm":
            notes.append(f"{label}: dropped it: kvgate runs vLLM, and not {instance.engine}.")
            continue
        entry, changes = _model(instance, common, path.parent.absolute())
        if served.intersection(entry["served_model_name"] or [instance.model]):
            name = f"{label}-{number}" if label in served else label
            entry["served_model_name"] = [name]
            changes.append(f"served as {name}, because another instance has the same model name.")
        served.update(entry["served_model_name"] or [instance.model])
        notes += [f"{label}: {change}" for change in changes]
        models.append({key: value for key, value in entry.items() if value})
    if not served:
        raise SetupError(f"{path} has no vLLM instance.", "kvgate runs only vLLM.")
    return config | {"models": models}, notes


def _model(
    instance: _Instance, common: dict[str, str], folder: Path
) -> tuple[dict[str, Any], list[str]]:
    """Return an instance's entry for `models`, and the notes on it."""
    variables = common | instance.kvcached_env | instance.engine_env
    notes = _dropped([*(instance.model_extra or ()), *sorted(variables.keys() & _DROPPED)])
    words = list(instance.engine_args)
    if backend := variables.pop("VLLM_ATTENTION_BACKEND", None):
        words += ["--attention-backend", backend]
        notes.append("changed VLLM_ATTENTION_BACKEND to --attention-backend.")
    flags, kept = vllm_flags.group(words), []
    for flag in flags:
        if why := _DROPPED.get(flag.name) or vllm_flags.collision(flag):
            notes.append(f"dropped {flag.name}: {why}.")
        elif flag.name != "--served-model-name":
            kept += flag.words
    # If CUDA_VISIBLE_DEVICES is not set, kvcached's controller runs the engine on the first GPUs.
    gpus = list(range(vllm_flags.gpus_per_worker(flags)))
    listed = variables.pop("CUDA_VISIBLE_DEVICES", "")
    if all(part.strip().isdecimal() for part in listed.split(",")):
        gpus = [int(part) for part in listed.split(",")]
        notes.append("changed CUDA_VISIBLE_DEVICES to gpus, which counts among the visible GPUs.")
    elif listed:
        notes.append("dropped CUDA_VISIBLE_DEVICES: set it for kvgate, then set gpus.")
    # kvcached's controller resolves a relative `venv_path` against the folder of its YAML file.
    venv = instance.venv_path if instance.using_venv else None
    entry = {
        "model": instance.model,
        "workers": 1,
        "gpus": gpus,
        "kvcached": variables.pop("ENABLE_KVCACHED", "").lower() in ("true", "1"),
        "engine_command": venv and str(folder / venv / "bin/vllm"),
        "served_model_name": list(vllm_flags.values_of(flags, "--served-model-name")),
        "engine_args": kept,
        "engine_env": {name: value for name, value in variables.items() if name not in _DROPPED},
    }
    return entry, notes


def _dropped(names: Iterable[str] | None) -> list[str]:
    unknown = "kvgate has no such setting"
    return [f"dropped {name}: {_DROPPED.get(name, unknown)}." for name in names or ()]
