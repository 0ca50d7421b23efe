"""What every source is, and what it does to a reply: drop the thinking, and put a price on it."""

import re

from cuco_ray.model.served import Served
from cuco_ray.model.settings.llm import LlmSettings, Price
from cuco_ray.search.protocols import Prompt, PromptRefused, Reply

MAX_REPLY_BYTES = 1 << 20

_CHARACTERS_PER_TOKEN = 3.5  # where the source does not count
_CODE = re.compile(
    r"^ *```.*?^ *``` *$|^ *<{5,9} ?SEARCH.*?^ *>{5,9} ?REPLACE|^ *\{\s*\".*?\} *$", re.DOTALL | re.MULTILINE
)
_STARTS_OVER = (
    r"wait(?! for| until| on)|hmm+|actually|oops|no,|scratch that|second thought|wrong|mistake|let me|instead:"
)
_HESITATES = r"but|however|maybe|perhaps|not sure|should I|need to|let's|alternatively|hold on|(wo|does|is)n't work"


class Source:
    def __init__(self, settings: LlmSettings) -> None:
        self.settings = settings

    async def start(self) -> Served:
        """Raises SetupError or InputError, with the cure, if no reply could ever come."""
        raise NotImplementedError

    async def complete(self, prompt: Prompt) -> Reply:
        """Raises ReplyPending, PromptRefused, or SetupError once the source stays unusable."""
        raise NotImplementedError

    async def close(self) -> None:
        """Safe to call twice, and after a start that failed."""

    async def check(self) -> str:
        """For `doctor`: what it offers, in words. Raises as `start` does."""
        served = await self.start()
        return f"{', '.join(served.models)}, with a context of {served.context_tokens:,} tokens"

    async def rehearse(self) -> str:
        """For `doctor --full`: `check`, with a reply if one comes at little cost. Raises as `complete` does."""
        return await self.check()


def concluded(reasoning: str) -> str:
    """The answer that some servers leave among a model's thoughts: its last code, unless it went on to doubt that."""
    prose = _CODE.sub(lambda code: "\0" * len(code[0]), reasoning)
    after = prose.rpartition("\0")[2]
    if "\0" not in prose or re.search(rf"\b({_STARTS_OVER}|{_HESITATES})(?!\w)|\?|```|<{{5}}|\w\s*\Z", after, re.I):
        return ""
    doubts = [doubt.end() for doubt in re.finditer(rf"\b({_STARTS_OVER})(?!\w)", prose, re.IGNORECASE)]
    return reasoning[prose.index("\0", doubts[-1] if doubts else 0) :]


def make_reply(
    settings: LlmSettings,
    prompt: Prompt,
    model: str,
    text: str,
    *,
    truncated: bool = False,
    prompt_tokens: int | None = None,
    reply_tokens: int | None = None,
    seconds: float = 0.0,
) -> Reply:
    if prompt_tokens is None:
        prompt_tokens = round(sum(len(message["content"]) for message in prompt.messages) / _CHARACTERS_PER_TOKEN)
    if reply_tokens is None:
        reply_tokens = round(len(text) / _CHARACTERS_PER_TOKEN)
    price = settings.prices.get(model, Price())
    cost = (prompt_tokens * price.prompt + reply_tokens * price.reply) / 1e6

    answer = text.rpartition("</think>")[2]  # many chat templates put the opening tag in the prompt
    if answer.lstrip().startswith("<think>"):
        answer, truncated = "", True
    encoded = answer.replace("\0", "").encode(errors="replace")
    if len(encoded) > MAX_REPLY_BYTES:
        raise too_large()
    return Reply(encoded.decode(), model, truncated, prompt_tokens, reply_tokens, cost, seconds)


def too_large() -> PromptRefused:
    return PromptRefused(f"The reply is larger than the limit of {MAX_REPLY_BYTES >> 20} MiB, and was not kept.")
