"""A vLLM server that the run starts, watches and stops. It listens on loopback, behind a key of its own."""

import asyncio
import contextlib
import http.client
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cuco_ray.backends.process import clean_environment, kill_group, tethered
from cuco_ray.errors import SetupError
from cuco_ray.llm.servers import Servers
from cuco_ray.model.served import Served
from cuco_ray.model.settings.llm import LlmSettings
from cuco_ray.search.protocols import Prompt, Reply

_HOST = "127.0.0.1"
_MAX_RESTARTS = 3  # with no reply between them
_STOP_SECONDS = 3


def serve_arguments(settings: LlmSettings, port: int) -> list[str]:
    sizes = ["--tensor-parallel-size", str(settings.vllm.gpus)]
    if settings.context_tokens:
        sizes += ["--max-model-len", str(settings.context_tokens)]
    address = ["--host", _HOST, "--port", str(port)]
    return ["serve", settings.target, *sizes, "--enable-prefix-caching", *settings.vllm.args, *address]


class ManagedVllm:
    def __init__(self, settings: LlmSettings) -> None:
        with socket.create_server((_HOST, 0)) as probe:
            self._port: int = probe.getsockname()[1]
        self._settings, self._key = settings, secrets.token_urlsafe()
        client_settings = settings.model_copy(update={"url": (f"http://{_HOST}:{self._port}/v1",)})
        self._client = Servers(client_settings, key=self._key, revive=self._revive)
        self._process: subprocess.Popen[bytes] | None = None
        self._restarts = 0
        self._reviving = asyncio.Lock()

    async def start(self) -> Served:
        await self._launch()
        return await self._client.start()

    async def complete(self, prompt: Prompt) -> Reply:
        reply = await self._client.complete(prompt)
        self._restarts = 0
        return reply

    async def close(self) -> None:
        self._stop()
        await self._client.close()

    async def _revive(self) -> None:
        async with self._reviving:
            if await asyncio.to_thread(self._healthy):
                return
            self._restarts += 1
            if self._restarts > _MAX_RESTARTS:
                raise SetupError("vLLM keeps dying. Give it more GPUs (llm.vllm.gpus) or a smaller llm.context_tokens.")
            await asyncio.to_thread(self._stop)
            await self._launch()

    async def _launch(self) -> None:
        program, *prefix = self._settings.vllm.command
        found = shutil.which(program) or shutil.which(program, path=Path(sys.executable).parent)
        if not found:
            raise SetupError(f"Cannot find {program!r}. Install cuco-ray[vllm] on this node, or set llm.vllm.command.")
        own = {name: value for name, value in os.environ.items() if name.startswith(("HF_", "HUGGING_FACE_"))}
        own |= {"VLLM_API_KEY": self._key, "VLLM_HOST_IP": _HOST, "VLLM_NO_USAGE_STATS": "1"}
        with tempfile.TemporaryFile("a+b") as log:
            self._process = process = subprocess.Popen(
                tethered([found, *prefix, *serve_arguments(self._settings, self._port)]),
                env=clean_environment(own),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            deadline = time.monotonic() + self._settings.vllm.start_seconds
            while process.poll() is None and time.monotonic() < deadline:
                if await asyncio.to_thread(self._healthy):
                    return
                await asyncio.sleep(0.1)
            late = f"is not ready after {self._settings.vllm.start_seconds:g} s (llm.vllm.start_seconds)"
            outcome = late if process.returncode is None else f"exited with status {process.returncode}"
            self._stop()
            log.seek(max(0, log.seek(0, os.SEEK_END) - 3000))
            tail = log.read().decode(errors="replace").replace(self._key, "[key]")
        raise SetupError(
            f"vLLM {outcome}. Check the model's name ({self._settings.target}), llm.vllm.gpus and llm.vllm.args. "
            f"Its output ends:\n{tail}"
        )

    def _healthy(self) -> bool:
        with contextlib.closing(http.client.HTTPConnection(_HOST, self._port, timeout=10)) as connection:
            try:
                connection.request("GET", "/health")
                return connection.getresponse().status == 200
            except (OSError, http.client.HTTPException):
                return False

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        process.terminate()  # lets it free its shared memory
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
        kill_group(process)
        if process.stdin:
            process.stdin.close()
