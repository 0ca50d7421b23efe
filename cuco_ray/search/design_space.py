"""The directives worth trying: those that the hardware allows, and those that a given source would follow."""

import itertools
import re
from typing import get_args

from cuco_ray.model.directive import CommBackend, Directive, Issuer, Placement, SyncScope
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.legality import contradiction, refusal
from cuco_ray.model.source import code_only, read_directive

Choices = dict[str, tuple[str | int, ...]]  # a field of Directive: its values

GRANULARITIES = (1 << 10, 1 << 12, 1 << 14, 1 << 16, 1 << 18, 1 << 20)

_COLLECTIVE = r"\.\s*(?:all_gather|all_reduce|all_to_all|reduce_scatter|reduce|broadcast|gather|scatter)\s*\("


def conservative(backend: CommBackend) -> Directive:
    """What the fast path declares."""
    granularity = 1 << 16 if backend == "lsa" else 1 << 18
    return Directive(backend=backend, issuer="cta", placement="after", sync_scope="peer", granularity=granularity)


def refused(hardware: Hardware) -> dict[CommBackend, str]:
    """The backends that cannot run here, each with the reason."""
    return {name: reason for name in get_args(CommBackend) if (reason := refusal(conservative(name), hardware))}


def backends(hardware: Hardware) -> tuple[CommBackend, ...]:
    """The backends worth searching, the most promising first."""
    legal = [name for name in ("lsa", "hybrid", "gin") if name not in refused(hardware)]
    worthwhile: dict[CommBackend, bool] = {
        "lsa": True,
        "hybrid": _several_teams(hardware),  # otherwise it is lsa or gin under another name
        "gin": hardware.gin == "native" or legal[:1] != ["lsa"],  # the loopback transport checks but cannot rank
    }
    return tuple(name for name, worth in worthwhile.items() if worth and name in legal)


def choices(hardware: Hardware) -> Choices:
    """Each dimension's distinct values. Any combination is legal; there is none if `backend` is empty."""
    return {
        "backend": backends(hardware),
        "issuer": get_args(Issuer),
        "placement": get_args(Placement),
        "sync_scope": tuple(scope for scope in get_args(SyncScope) if scope != "team" or _several_teams(hardware)),
        "granularity": GRANULARITIES,
    }


def directives(hardware: Hardware) -> list[Directive]:
    space = choices(hardware)
    points = itertools.product(*space.values())
    return [Directive.model_validate(dict(zip(space, point, strict=True))) for point in points]


def honoured(source: str) -> tuple[str, ...]:
    """The dimensions whose change alone, with no other edit, changes what this source does."""
    code = code_only(source)

    def has(pattern: str) -> bool:
        return re.search(pattern, code) is not None

    channel, collectives = has(r"\bChannel\s*<\s*Directive\b"), has(r"\bCollectives\s*<\s*Directive\b")
    puts = collectives or (channel and has(r"\.\s*put\s*\("))
    peer_pointers = has(r"\.\s*(?:at|on)\s*\(|\bncclGet(?:Lsa|Peer)") and not has(r"\.\s*direct\s*\(")
    lsa_only = peer_pointers or has(r"\b(?:Mailbox|Multimem|Relay|GemmSwap|GemmStream)\b")
    through_parts = {
        "backend": (channel or collectives) and not lsa_only,
        "issuer": puts,
        "placement": False,
        "sync_scope": channel or (collectives and has(_COLLECTIVE)),
        "granularity": puts,
    }
    return tuple(name for name, used in through_parts.items() if used or has(rf"\bDirective\s*::\s*{name}\b"))


def mutable(source: str, hardware: Hardware) -> Choices:
    """For each dimension that the source honours, the values to try, its own included. Empty without a directive."""
    try:
        declared = read_directive(source)
    except ValueError:
        return {}
    if declared is None:
        return {}
    space: Choices = {}
    for name in honoured(source):
        values = dict.fromkeys((*choices(hardware)[name], getattr(declared, name)))
        fitting = [value for value in values if not contradiction(source, declared.model_copy(update={name: value}))]
        if len(fitting) > 1:
            space[name] = tuple(sorted(fitting) if name == "granularity" else fitting)
    return space


def _several_teams(hardware: Hardware) -> bool:
    return 1 < hardware.lsa_team_size < hardware.ranks
