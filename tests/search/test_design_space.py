import itertools

import pytest

from cuco_ray.model.hardware import Hardware
from cuco_ray.model.legality import refusal
from cuco_ray.search import design_space

DECLARED = "CUCO_DIRECTIVE(lsa, cta, after, peer, 48);\n"


def hardware(team=4, gin="none"):
    return Hardware(topology="", timing="modelled", gpu="", arch="", ranks=4, sms=4, lsa_team_size=team, gin=gin)


@pytest.mark.parametrize(("team", "gin"), list(itertools.product((0, 1, 2, 4), ("none", "loopback", "native"))))
def test_all_that_is_offered_is_legal_and_something_is_offered_if_anything_is(team, gin):
    offered = design_space.directives(hardware(team, gin))
    assert not any(refusal(directive, hardware(team, gin)) for directive in offered)
    assert bool(offered) == (len(design_space.refused(hardware(team, gin))) < 3)


def test_choices_that_mean_nothing_new_or_cannot_be_ranked_are_left_out():
    assert design_space.backends(hardware(4, "loopback")) == ("lsa",)
    assert design_space.backends(hardware(4, "native")) == ("lsa", "gin")
    assert design_space.backends(hardware(1, "native")) == ("gin",)
    assert "team" not in design_space.choices(hardware(4))["sync_scope"]
    assert "team" in design_space.choices(hardware(2, "native"))["sync_scope"]


@pytest.mark.parametrize(
    ("code", "dimensions"),
    [
        ("ncclGetLsaPointer(w, 0, 1); // Channel<Directive>", ""),
        ("Channel<Directive> c; round.put(g, 1, a, b, n);", "backend issuer sync_scope granularity"),
        ("Channel<Directive> c; round.at(1, y)[0] = 1;", "sync_scope"),
        ("Channel<Directive> c; Mailbox<int> box;", "sync_scope"),
        ("Channel<Directive> c; Relay<Directive> relay;", "sync_scope"),
        ("Collectives<Directive> c; c.send(a, n, t, 1, s);", "backend issuer granularity"),
        ("if constexpr (Directive::placement == Placement::fused) {}", "placement"),
    ],
)
def test_a_source_honours_only_what_it_uses(code, dimensions):
    assert design_space.honoured(DECLARED + code) == tuple(dimensions.split())


def test_mutable_values_include_the_sources_own():
    space = design_space.mutable(DECLARED + "Collectives<Directive> c; c.all_gather();", hardware())
    assert set(space) == {"issuer", "sync_scope", "granularity"}
    assert space["granularity"] == (48, *design_space.GRANULARITIES)
    assert design_space.mutable("CUCO_DIRECTIVE(nonsense);", hardware()) == {}
