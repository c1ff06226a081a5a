"""Translates the YAML file of kvcached's controller into kvgate's settings."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from engines.errors import SetupError
from engines.vllm import flags as vllm_flags
from gateway.config.field_types import Pairs, Seconds, Words
from gateway.config.yaml_file import CONFIG_VERSION, read_yaml

# Each _DROPPED table lists what the import leaves out, with the reason that the user is shown.
_PRIVATE_SOCKETS = "workers listen on private sockets, behind the gateway"
_DROPPED_FLAGS = {
    "--host": _PRIVATE_SOCKETS,
    "--port": _PRIVATE_SOCKETS,
    "--api-key": "set KVGATE_API_KEY for the gateway",
    "--disable-log-requests": "vLLM has removed it, and logs no requests by default",
}
_DROPPED_VARIABLES = {
    "VLLM_USE_V1": "vLLM no longer reads it",
    "VLLM_SERVER_DEV_MODE": "kvgate sets it",
    "KVCACHED_AUTOPATCH": "kvgate sets it",
    "VLLM_PORT": "several workers would compete for that port",
}
_UNKNOWN = "kvgate has no such setting"
_DROPPED_KEYS = {
    "launch_delay_seconds": "workers on one GPU start one at a time",
    "check_interval_seconds": "kvgate uses a timer, and does not poll",
    "enable_router": "the gateway always runs",
    "wakeup_on_request": "a request always wakes its model",
    "name": "workers are named after their model",
}


class _Section(BaseModel):
    """A part of the controller's file. Unknown keys are kept, so that they can be reported."""

    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True)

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


class _Controller(_Section):
    kvcached: dict[str, str] = {}
    router: _Router = _Router()
    sleep_manager: _SleepManager = _SleepManager()
    instances: list[_Instance] = Field(min_length=1, max_length=256)


def convert(path: Path) -> tuple[dict[str, Any], list[str]]:
    """Return kvgate's settings, and a note on each thing that was dropped or changed."""
    try:
        controller = _Controller.model_validate(read_yaml(path))
    except ValidationError as error:
        first = error.errors()[0]
        raise SetupError(
            f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}.",
            "Is it a kvcached controller's file, with its indentation intact?",
        ) from None
    conversion = _Conversion(path)
    return conversion.settings(controller), conversion.notes


class _Conversion:
    """Converts one controller file, and collects the notes for the user."""

    def __init__(self, path: Path) -> None:
        self.notes: list[str] = []
        self._path = path
        self._served_names: set[str] = set()

    def settings(self, controller: _Controller) -> dict[str, Any]:
        router, sleep = controller.router, controller.sleep_manager
        self._drop_extras("", controller)
        self._drop_extras("router: ", router)
        self._drop_extras("sleep_manager: ", sleep)
        host = "127.0.0.1" if router.router_host == "localhost" else router.router_host
        self.notes.append(
            f"changed: the gateway listens only on {host}, and clients need the API key."
        )
        config: dict[str, Any] = {
            "version": CONFIG_VERSION,
            "host": host,
            "port": router.router_port,
        }
        if sleep.auto_sleep_enabled:
            config |= {"idle_sleep": sleep.idle_threshold_seconds}
            config |= {"min_sleep": sleep.min_sleep_duration}
            self.notes.append(
                "sleep_manager: changed: min_sleep_duration is min_sleep, "
                "and no request fails because of it."
            )
        elif sleep.model_fields_set & {"idle_threshold_seconds", "min_sleep_duration"}:
            self.notes.append("sleep_manager: dropped the sleep times: auto_sleep_enabled is off.")

        common = {name.upper(): value for name, value in controller.kvcached.items()}
        entries = (self._model(n, each, common) for n, each in enumerate(controller.instances))
        models = [entry for entry in entries if entry]
        if not models:
            raise SetupError(f"{self._path} has no vLLM instance.", "kvgate runs only vLLM.")
        return config | {"models": models}

    def _model(self, number: int, instance: _Instance, common: dict[str, str]) -> dict[str, Any]:
        """Return an instance's entry for `models`, which is empty if its engine is not vLLM."""
        label = str((instance.model_extra or {}).get("name") or f"instance{number + 1}")
        where = f"{label}: "
        if instance.engine.lower() != "vllm":
            self.notes.append(f"{where}dropped it: kvgate runs vLLM, and not {instance.engine}.")
            return {}
        self._drop_extras(where, instance)
        environment = common | instance.kvcached_env | instance.engine_env
        entry: dict[str, Any] = {"model": instance.model, "workers": 1}
        entry["gpus"] = self._gpus(where, environment.pop("CUDA_VISIBLE_DEVICES", None))
        entry["kvcached"] = environment.pop("ENABLE_KVCACHED", "").lower() in ("true", "1")
        if instance.using_venv and instance.venv_path:
            # The controller reads a relative path from its file's folder.
            entry["engine_command"] = str(
                self._path.parent.absolute() / instance.venv_path / "bin/vllm"
            )
        words = list(instance.engine_args)
        if backend := environment.pop("VLLM_ATTENTION_BACKEND", None):
            words += ["--attention-backend", backend]
            self.notes.append(f"{where}changed VLLM_ATTENTION_BACKEND to --attention-backend.")
        for name in sorted(environment.keys() & _DROPPED_VARIABLES):
            del environment[name]
            self.notes.append(f"{where}dropped {name}: {_DROPPED_VARIABLES[name]}.")

        flags = vllm_flags.group(words)
        names = [n for flag in flags if flag.name == "--served-model-name" for n in flag.values]
        if self._served_names & set(names or [instance.model]):
            names = [label if label not in self._served_names else f"{label}-{number + 1}"]
            self.notes.append(
                f"{where}served as {names[0]}, because another instance has the same model name."
            )
        self._served_names.update(names or [instance.model])
        entry["served_model_name"] = names
        entry["engine_args"] = self._arguments(where, flags)
        entry["engine_env"] = environment
        gpu_count = vllm_flags.gpus_per_worker(flags)
        # kvcached's controller runs an engine without CUDA_VISIBLE_DEVICES on the first GPUs.
        entry["gpus"] = entry["gpus"] or list(range(gpu_count))
        return {key: value for key, value in entry.items() if value}

    def _gpus(self, where: str, listed: str | None) -> list[int]:
        """Return the GPU indices in CUDA_VISIBLE_DEVICES, or none if it is unset or holds UUIDs."""
        if not listed:
            return []
        if all(part.strip().isdecimal() for part in listed.split(",")):
            self.notes.append(
                f"{where}changed CUDA_VISIBLE_DEVICES to gpus, which counts among the visible GPUs."
            )
            return [int(part) for part in listed.split(",")]
        self.notes.append(f"{where}dropped CUDA_VISIBLE_DEVICES: set it for kvgate, then set gpus.")
        return []

    def _arguments(self, where: str, flags: list[vllm_flags.Flag]) -> list[str]:
        kept: list[str] = []
        for flag in flags:
            if why := _DROPPED_FLAGS.get(flag.name) or vllm_flags.collision(flag):
                self.notes.append(f"{where}dropped {flag.name}: {why}.")
            elif flag.name != "--served-model-name":
                kept += flag.words
        return kept

    def _drop_extras(self, where: str, section: _Section) -> None:
        for key in section.model_extra or {}:
            self.notes.append(f"{where}dropped {key}: {_DROPPED_KEYS.get(key, _UNKNOWN)}.")
