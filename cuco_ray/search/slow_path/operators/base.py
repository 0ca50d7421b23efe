from dataclasses import dataclass

from cuco_ray.model.settings.search import Phase


@dataclass(frozen=True)
class Operator:
    name: str
    task: str  # what the prompt asks for: a Jinja template over `brief` and `others`, the kernels that it shows
    edits: bool = False  # the reply is SEARCH/REPLACE edits, not whole blocks
    mates: bool = False  # it takes a second parent
    steered: bool = False  # it may be sent to a directive that nobody has tried
    weight: float = 0  # how often it is drawn, unless the schedule has a setting of its name

    def weight_in(self, phase: Phase) -> float:
        return getattr(phase, self.name, self.weight)
