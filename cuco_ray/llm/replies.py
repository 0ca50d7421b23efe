"""What every source does to a reply: drop the thinking, and put a price on it."""

from cuco_ray.model.settings.llm import LlmSettings, Price
from cuco_ray.search.protocols import Prompt, Reply

_CHARACTERS_PER_TOKEN = 3.5  # where the source does not count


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
    answer = answer.replace("\0", "").encode(errors="replace").decode()
    return Reply(answer, model, truncated, prompt_tokens, reply_tokens, cost, seconds)
