"""A folder for clusters without a network: the run writes NAME.prompt.md, and someone adds NAME.reply.md."""

import os
from pathlib import Path

from cuco_ray.errors import InputError, SetupError
from cuco_ray.llm.replies import MAX_REPLY_BYTES, Source, make_reply
from cuco_ray.model.served import Served
from cuco_ray.model.settings.llm import LlmSettings
from cuco_ray.reading.text import read_text
from cuco_ray.search.protocols import Prompt, Reply, ReplyPending

_CONTEXT_TOKENS = 128_000


class ReplyFolder(Source):
    def __init__(self, settings: LlmSettings) -> None:
        super().__init__(settings)
        self._folder = Path(settings.target).expanduser().absolute()
        self._models = settings.model or ("mailbox",)

    async def start(self) -> Served:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise self._unusable(error.strerror) from None
        if not os.access(self._folder, os.W_OK):
            raise self._unusable("it is read-only")
        context = self.settings.context_tokens or _CONTEXT_TOKENS
        return Served(
            models=self._models,
            context_tokens=context,
            reply_tokens=min(self.settings.max_tokens, context // 3),
            batch=self.settings.batch,
        )

    async def complete(self, prompt: Prompt) -> Reply:
        # The digest keeps a reply from being taken for another run's prompt of the same number.
        name = f"{prompt.candidate or 0:05d}-{prompt.purpose}-{prompt.digest[:8]}"
        answer = self._folder / f"{name}.reply.md"
        if answer.exists() and (text := read_text(answer, MAX_REPLY_BYTES)).strip():
            return make_reply(self.settings, prompt, prompt.model or self._models[0], text)
        for path in self._folder.glob(f"{name}*"):
            if path != answer and not path.name.endswith((".prompt.md", "~")):
                raise InputError(f"{path} looks like a reply. Rename it to {answer.name}, then resume the run.")

        question, draft = self._folder / f"{name}.prompt.md", self._folder / f".{name}.draft"
        try:
            draft.write_text(_as_one_text(prompt), encoding="utf-8", errors="replace")
            draft.replace(question)  # whoever watches the folder never sees half a prompt
        except OSError as error:
            raise self._unusable(error.strerror) from None
        raise ReplyPending(f"{answer} is not there yet")

    async def check(self) -> str:
        return f"the folder {self._folder}, which a run will write to"

    def _unusable(self, reason: str | None) -> SetupError:
        return SetupError(
            f"Cannot write to the reply folder {self._folder}: {reason}. Give --llm dir:PATH another folder."
        )


def _as_one_text(prompt: Prompt) -> str:
    return "\n".join(
        f"# Your earlier reply\n\n{message['content']}\n" if message["role"] == "assistant" else message["content"]
        for message in prompt.messages
    )
