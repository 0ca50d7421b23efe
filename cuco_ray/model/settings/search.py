"""The `search` section: budgets, starting points, populations and the schedule."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from cuco_ray.model.base import Record

Temperature = Annotated[float, Field(ge=0, le=2)]
EARLY_STOPS = ("patience", "near_bound")  # off where only `candidates` is given


class Phase(Record):
    """How islands behave during one part of a run."""

    diff: float = Field(0.25, ge=0, description="weight of small edits among the LLM's mutations")
    rewrite: float = Field(0.60, ge=0, description="weight of rewrites of the evolve blocks")
    crossover: float = Field(0.15, ge=0, description="weight of crosses between two kernels")
    temperatures: tuple[Temperature, ...] = Field((0.0, 0.2, 0.5), min_length=1, description="each prompt draws one")
    selection: float = Field(2.5, ge=0, le=20, description="how strongly fast parents are preferred; 0 is uniform")
    novelty: float = Field(0.1, ge=0, le=1, description="share of prompts that are steered to an untried directive")

    @model_validator(mode="after")
    def _has_an_operator(self) -> Self:
        if self.diff + self.rewrite + self.crossover == 0:
            raise ValueError("give diff, rewrite or crossover a weight above 0")
        return self


class ExplorePhase(Phase):
    diff: float = Field(0.15, ge=0, description=Phase.model_fields["diff"].description)
    rewrite: float = Field(0.70, ge=0, description=Phase.model_fields["rewrite"].description)
    temperatures: tuple[Temperature, ...] = Field((0.2, 0.5, 0.8), min_length=1, description="each prompt draws one")
    selection: float = Field(1.0, ge=0, le=20, description=Phase.model_fields["selection"].description)
    novelty: float = Field(0.5, ge=0, le=1, description=Phase.model_fields["novelty"].description)


class Schedule(Record):
    explore_fraction: float = Field(0, ge=0, le=1, description="share of the budget that explores; 0 only exploits")
    explore: ExplorePhase = Field(ExplorePhase(), description="the first phase")
    exploit: Phase = Field(Phase(), description="the second phase")

    def at(self, progress: float) -> Phase:
        return self.explore if progress < self.explore_fraction else self.exploit


class SearchSettings(Record):
    candidates: int = Field(100, ge=1, le=1_000_000, description="stop after this many candidates")
    patience: int | None = Field(
        32, ge=1, description="stop after this many tries gain under 1%; none if only `candidates` is given"
    )
    near_bound: float | None = Field(
        0.95, gt=0, le=1, description="stop at this share of the bound's speed; none if only `candidates` is given"
    )
    replies: int | None = Field(None, ge=1, description="stop after the model has written this many candidates")
    seconds: float | None = Field(None, gt=0, description="stop after this much time")
    tokens: int | None = Field(None, gt=0, description="stop after this many prompt and reply tokens")
    cost: float | None = Field(None, gt=0, description="stop after spending this much, at the prices in llm.prices")
    seed: int = Field(0, description="seeds every random choice of the search")

    fast_path: bool = Field(True, description="start from the baseline lowered to device code")
    fusion: bool = Field(True, description="the fast path also fuses, where a rule fits")
    shipped_seeds: bool = Field(True, description="start from the workload's seeds/ folder as well")
    strategy: Literal["evolve", "best-of-n"] = Field(
        "evolve", description="best-of-n is a control: independent rewrites of the best starting point, no feedback"
    )
    schedule: Schedule = Field(Schedule(), description="explore, then exploit")

    islands: int = Field(2, ge=1, le=64, description="populations that evolve side by side")
    population: int = Field(24, ge=2, le=1000, description="distinct kernels that an island keeps, beside its archive")
    migration_interval: int = Field(
        20, ge=1, description="an island takes migrants after this many children of its own"
    )
    migrants: int = Field(2, ge=0, description="how many of its neighbour's best it then takes")

    tuning_trials: int = Field(
        6, ge=0, description="with an LLM, knob settings tried on a promising kernel, and again after each gain"
    )
    inspirations: int = Field(1, ge=0, le=8, description="other good kernels shown in a prompt")
    diagnoses: bool = Field(True, description="prompts show the parent's profile and knob trials; off is a control")
    repairs: int = Field(1, ge=0, le=8, description="attempts to repair a kernel that the judge rejected")
    lessons_interval: int = Field(
        8, ge=0, description="the model renews its lessons after this many verdicts; 0: never"
    )

    @model_validator(mode="before")
    @classmethod
    def _a_given_number_is_meant(cls, given: Any) -> Any:
        return dict.fromkeys(EARLY_STOPS) | given if isinstance(given, dict) and "candidates" in given else given
