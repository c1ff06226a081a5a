"""Extends vLLM's sleep mode, from inside vLLM.

Parking moves a sleeping engine's remaining CUDA state into RAM, so that it holds no GPU memory. The
other calls allocate or free the RAM in which a sleeping engine keeps its weights.
"""

import asyncio
import json
import sys
from bisect import bisect_left
from pathlib import Path
from typing import Any

import psutil
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

# One call pins about this much RAM for the weights. Pinning takes half a second for each GiB, and
# the engine computes nothing meanwhile, so each call is kept short.
PIECE_BYTES = 128 << 20
_CHECKPOINT = [sys.executable, "-I", "-S", str(Path(__file__).with_name("kvgate_checkpoint.py"))]


class Parking:
    """A middleware with the routes that checkpoint a sleeping engine's CUDA state, and restore it.

    The driver is called from here and not from the gateway, because the engine may run in a
    container whose processes the gateway can't see.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._helpers: list[asyncio.subprocess.Process] = []
        self._parker: asyncio.subprocess.Process | None = None
        self._routes = {
            "/kvgate/can_park": self._can_park,
            "/kvgate/park": self._park,
            "/kvgate/unpark": self._unpark,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = self._routes.get(scope["path"]) if scope["type"] == "http" else None
        app = JSONResponse(await route()) if route else self._app
        await app(scope, receive, send)

    async def _can_park(self) -> Any:
        return await _outcome(await self._start_helper([]))

    async def _park(self) -> Any:
        server = psutil.Process()
        pids = {process.pid for process in (server, *server.children(recursive=True))}
        # Leave out earlier runs of kvgate_checkpoint.py, which are our children and use CUDA too.
        self._parker = await self._start_helper(sorted(pids - {one.pid for one in self._helpers}))
        return await _outcome(self._parker)

    async def _unpark(self) -> Any:
        assert self._parker
        assert self._parker.stdin
        self._parker.stdin.write(b"\n")
        return await _outcome(self._parker)

    async def _start_helper(self, pids: list[int]) -> asyncio.subprocess.Process:
        command, pipe = [*_CHECKPOINT, *map(str, pids)], asyncio.subprocess.PIPE
        helper = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe)
        self._helpers = [helper, *(one for one in self._helpers if one.returncode is None)]
        return helper


async def _outcome(helper: asyncio.subprocess.Process) -> Any:
    assert helper.stdout
    line = await helper.stdout.readline()
    return json.loads(line) if line else {"failed": "the process that calls the driver has died"}


class WeightsInRam:
    """vLLM adds these methods to its GPU worker, and /collective_rpc calls them.

    The methods that pin and drop the weights return their errors. If one raised, vLLM would leave
    the other ranks' replies unread, and mistake them for the replies to its next call.
    """

    model_runner: Any
    reload_weights: Any
    _kvgate_pinned_allocations = 0

    def kvgate_pin_weights(self) -> dict[str, Any]:
        """Pin some more of the RAM that a sleep at level 1 needs, and say whether that was all.

        The memory is freed again at once, but PyTorch's allocator keeps it pinned. The sleep then
        reuses it, and need not wait for pinning.
        """
        try:
            import torch

            sizes = [data.handle[1] for data in _weight_allocations().values()]
            first = end = self._kvgate_pinned_allocations
            while end < len(sizes) and sum(sizes[first:end]) < PIECE_BYTES:
                end += 1
            # Allocate the earlier calls' blocks again too. Otherwise PyTorch would reuse those free
            # blocks for the new sizes, and pin nothing more.
            held = [
                torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
                for size in sizes[:end]
            ]
            self._kvgate_pinned_allocations = len(held)
        except Exception as error:  # noqa: BLE001 - vLLM's internals may have changed.
            return {"failed": repr(error)}
        return {"is_done": end == len(sizes)}

    def kvgate_reload_weights(self) -> None:
        """Reload the weights offline, to spare a slow call to Hugging Face for each file."""
        from huggingface_hub import constants
        from kvgate_upload import fast_uploads

        was_offline, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
        try:
            with fast_uploads():
                self.reload_weights()
        finally:
            constants.HF_HUB_OFFLINE = was_offline

    def kvgate_drop_weights(self) -> dict[str, Any]:
        """Free a sleeping engine's copy of its weights, as if it had slept at level 2."""
        try:
            import torch

            # A module's buffers, such as RoPE's tables, can't be reloaded from the weight files, so
            # an allocation that contains one keeps its copy in RAM.
            buffers = sorted(each.data_ptr() for each in self.model_runner.get_model().buffers())
            for start, data in _weight_allocations().items():
                if bisect_left(buffers, start) == bisect_left(buffers, start + data.handle[1]):
                    data.cpu_backup_tensor = None
            torch._C._host_emptyCache()
            self._kvgate_pinned_allocations = 0
        except Exception as error:  # noqa: BLE001 - vLLM's internals may have changed.
            return {"failed": repr(error)}
        return {}


def _weight_allocations() -> dict[int, Any]:
    from vllm.device_allocator.cumem import CuMemAllocator

    allocations = CuMemAllocator.get_instance().pointer_to_data
    return {start: data for start, data in allocations.items() if data.tag == "weights"}
