"""Prompts: a stable start for the server's prefix cache, then the task, both cut to fit the model's context."""

from dataclasses import dataclass

from cuco_ray.errors import SetupError
from cuco_ray.model import ptx
from cuco_ray.model.blocks import BlockError
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job
from cuco_ray.model.links import aimed_at, memory_gb_per_s
from cuco_ray.model.profile import Diagnosis, Profile
from cuco_ray.model.served import Served
from cuco_ray.search import design_space
from cuco_ray.search.blocks import marked, unmarked
from cuco_ray.search.slow_path import listings, reference
from cuco_ray.search.slow_path.experience import Experience
from cuco_ray.search.slow_path.operators.base import Operator
from cuco_ray.search.slow_path.population import Cell, Member
from cuco_ray.search.slow_path.rendering import render, template
from cuco_ray.search.slow_path.standalone import mark_step

_CHARACTERS_PER_TOKEN = 2.8  # dense CUDA, with room for error
_MOST_CHARACTERS_PER_TOKEN = 4.5
_REQUEST_CHARACTERS = 1200  # the last lines, which say how to answer
_MESSAGE_CHARACTERS = 3000
_SYSTEM_SHARE = 0.65  # of the room for the prompt


@dataclass(frozen=True)
class Brief:
    operator: Operator
    parent: Member
    focus: int | None = None  # picks one of the angles of attack, in turn
    mate: Member | None = None
    inspirations: tuple[Member, ...] = ()
    steer: Cell | None = None  # a directive that nobody has tried
    experience: Experience | None = None
    measured: bool = False  # it shows the parent's bound, profile and knob trials
    aim: Diagnosis | None = None  # the flaw to remove
    profile: Profile | None = None  # of the parent, or of another setting of it


class Prompter:
    def __init__(self, job: Job, hardware: Hardware, served: Served) -> None:
        self._standalone = job.workload.standalone
        self._context_tokens = served.context_tokens
        self._room = int((served.context_tokens - served.reply_tokens) * _CHARACTERS_PER_TOKEN) - _REQUEST_CHARACTERS
        parts = reference.pages(job, hardware)
        facts = {"job": job, "workload": job.workload, "hardware": hardware, "parts": parts, "ptx": ptx.SUMMARY}
        facts |= {"choices": design_space.choices(hardware), "refused": design_space.refused(hardware)}
        facts |= {"aimed_link": aimed_at(job.judge, hardware), "memory_gb_per_s": memory_gb_per_s(hardware.gpu)}

        # In order of need: what does not fit is left out, and the rest keeps its place.
        texts = {name: render(f"{name}.md.j2", **facts) for name in ("system", "contract")} | parts
        texts |= {name: render(f"{name}.md.j2", **facts) for name in ("nccl", "baseline")}
        left = self._room * _SYSTEM_SHARE - len(texts["system"])
        for name in list(texts)[1:]:
            if len(texts[name]) > left:
                del texts[name]
            else:
                left -= len(texts[name])
        self.system = "\n".join(texts.values())
        self._angles = render("angles.txt.j2", **facts).splitlines()

    def task(self, brief: Brief) -> str:
        """Raises SetupError if a starting point can never fit."""
        room = self._room - len(self.system)
        angle = None if brief.focus is None or brief.aim else self._angles[brief.focus % len(self._angles)]
        source = editable(brief.parent.candidate.source, standalone=self._standalone)
        others = [member for member in (brief.mate, *brief.inspirations) if member]
        experience, task = brief.experience, template(brief.operator.task)
        verdict = brief.parent.verdict
        diagnoses = brief.profile.diagnoses if brief.profile else ()
        # A compiler quotes its own lines, and what a program prints may be about any file.
        said = verdict.message[:_MESSAGE_CHARACTERS]
        numbered = [said] * (verdict.stage != "build" and not self._standalone) + [one.evidence for one in diagnoses]
        lines = listings.named(brief.parent.candidate.source, numbered)
        facts = {"brief": brief, "task": task, "source": source, "angle": angle, "lines": lines, "said": said}
        while True:
            text = render("task.md.j2", others=others, experience=experience, **facts)
            if len(text) <= room:
                return text
            if len(others) > bool(brief.mate):
                others.pop()
            elif experience:
                experience = None
            elif others:
                others.pop()
            else:
                break
        least = (len(self.system) + len(text)) / _MOST_CHARACTERS_PER_TOKEN
        if least > self._context_tokens and brief.parent.candidate.island is None:
            raise SetupError(
                f"A prompt with candidate {brief.parent.id} takes over {least:.0f} tokens, and the model's context is "
                f"{self._context_tokens}. Serve a longer context, or correct llm.context_tokens."
            )
        return text


def editable(source: str, *, standalone: bool = False) -> str:
    """What a model is shown, and edits."""
    source, mark = source.removeprefix("\ufeff").replace("\r\n", "\n"), mark_step if standalone else marked
    try:
        return mark(source)
    except BlockError:  # markers that do not pair up bound nothing
        return mark(unmarked(source))
