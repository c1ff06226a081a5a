"""Probes the documented Python."""

import inspect
from pkgutil import resolve_name

import numpy as np
from safetensors import safe_open

from gateway import kv
from tests.compatibility.faulty_engine import faulty_engine
from tests.compatibility.support import ask

CALLABLES = (
    "gateway.app:create_app",
    "gateway.kv:load",
    "gateway.kv:capture",
    "gateway.kv:Capture",
    "gateway.kv:Capture.save",
)


def names(kvgate):
    for name in CALLABLES:
        parameters = inspect.signature(resolve_name(name)).parameters.values()
        for position, parameter in enumerate(parameters):
            if parameter.kind is parameter.VAR_KEYWORD:
                yield f"{name} takes any keyword"
            else:
                yield f"{name} takes {parameter.name} at position {position}"
        required = [p.name for p in parameters if p.default is p.empty and p.kind != p.VAR_KEYWORD]
        yield f"{name} requires {required}"

    layer = np.zeros((3, 1, 2), np.float32)
    kv.Capture(np.arange(3), [layer], [layer], {}).save("capture.safetensors")
    with safe_open("capture.safetensors", "numpy") as file:
        for tensor in file.keys():  # noqa: SIM118 (the file is not a dict)
            yield f"a saved capture holds {tensor}"

    with faulty_engine("sim") as engine:
        environment = {"KVGATE_STATIC_BACKENDS": engine.url}
        gateway = kvgate(program=("uvicorn", "gateway.app:app"), env=environment)
        gateway.expect("Uvicorn running")
        yield f"uvicorn gateway.app:app answers a chat with {ask(gateway).status}"
