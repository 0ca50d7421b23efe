"""What an island wants tried next."""

from cuco_ray.model.base import Record


class Plan(Record):
    """Self-contained: the same plan and the same replies give the same candidate, on any machine."""

    id: int  # of the candidate
    island: int
    parent: int
    operator: str  # "knobs", or a key of slow_path's OPERATORS
    source: str  # for "knobs" the candidate's, else the parent's
    mate: int | None = None  # the other side of a crossover
    model: str = ""
    temperature: float | None = None
    system: str = ""  # the stable start of the prompt: the same text for a whole run
    task: str = ""  # the rest of it
    structured: bool = False  # the directive is asked for in a request of its own
    backends: tuple[str, ...] = ()  # that a directive may name
    wants_lessons: bool = False
    standalone: bool = False  # the source is a program with its own check and clock

    @property
    def needs_llm(self) -> bool:
        return self.operator != "knobs"
