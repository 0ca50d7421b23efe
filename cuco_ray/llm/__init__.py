"""Sources of replies: OpenAI-compatible servers, a vLLM server of our own, a mailbox folder, a recorded run."""

from pathlib import Path
from typing import Protocol

from cuco_ray.llm.mailbox import Mailbox
from cuco_ray.llm.replay import Recording, Replay
from cuco_ray.model.served import Served
from cuco_ray.model.settings.llm import LlmSettings
from cuco_ray.search.protocols import LanguageModel


class Source(LanguageModel, Protocol):
    async def start(self) -> Served:
        """Raises SetupError or InputError, with the cure, if no reply could ever come."""

    async def close(self) -> None:
        """Safe to call twice, and after a start that failed."""


def open_source(settings: LlmSettings, *, recording: Recording = ()) -> Source | None:
    """None if the settings name no source. `recording` is what the run that `replay:` names has recorded."""
    if settings.kind == "none":
        return None
    if settings.kind == "dir":
        return Mailbox(Path(settings.target).expanduser().absolute(), settings)
    if settings.kind == "replay":
        return Replay(recording, settings)
    # These import openai, which takes a second.
    from cuco_ray.llm.managed import ManagedVllm
    from cuco_ray.llm.servers import Servers

    return ManagedVllm(settings) if settings.kind == "vllm" else Servers(settings)
