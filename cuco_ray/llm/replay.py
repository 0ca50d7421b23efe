"""A recorded run's plans and replies, again: the same kernels come out, and are judged afresh."""

from cuco_ray.errors import InputError
from cuco_ray.llm.replies import Source
from cuco_ray.model.plan import Plan
from cuco_ray.model.served import Served
from cuco_ray.model.settings.llm import LlmSettings
from cuco_ray.search.protocols import Prompt, PromptRefused, Reply
from cuco_ray.store import folder


class Replay(Source):
    def __init__(self, settings: LlmSettings) -> None:
        super().__init__(settings)
        self._path = settings.target
        with folder.read(self._path) as run:
            recording = [(plan, {one.purpose: one for one in run.exchanges(plan.id)}) for plan in run.plans()]
        # Candidates get new ids, and two tasks may be equal, so each task gains a first line that names its replies.
        answered = {_label(plan): (plan, replies) for plan, replies in recording if plan.operator in replies}
        self._script = tuple(plan.model_copy(update={"task": f"{k}\n{plan.task}"}) for k, (plan, _) in answered.items())
        self._replies = {label: replies for label, (_, replies) in answered.items()}

    async def start(self) -> Served:
        if not self._script:
            raise InputError(
                f"{self._path} has no replies to replay. Give replay: the folder of a run that had an LLM."
            )
        models = tuple(dict.fromkeys(plan.model for plan in self._script))
        return Served(models=models, context_tokens=0, reply_tokens=0, script=self._script)

    async def complete(self, prompt: Prompt) -> Reply:
        label = prompt.messages[-1]["content"].partition("\n")[0]
        reply = self._replies.get(label, {}).get(prompt.purpose)
        if reply is None:
            raise PromptRefused(f"{self._path} has no reply to this {prompt.purpose} prompt")
        return Reply(reply.reply, reply.model, reply.truncated, reply.prompt_tokens, reply.reply_tokens)

    async def check(self) -> str:
        await self.start()
        return f"{len(self._script)} recorded replies in {self._path}"


def _label(plan: Plan) -> str:
    return f"(A replay of candidate {plan.id}.)"
