"""Random step graphs, as workloads whose generated baseline is the reference.

A strand starts from an input of its own, and takes one matrix through products, loops and collectives. The matrix has
`tokens` rows or a rank's share of them, and `hidden` columns.
"""

import random
import re

from cuco_ray.codegen.baseline import baseline_source
from cuco_ray.model import graph
from cuco_ray.model.graph import Store, Term
from cuco_ray.model.workload import InputSpec, OutputSpec, Range, Workload

ALL, SHARE = "tokens", "tokens / ranks"
HERE = "_0 * hidden + _1"


class Strand:
    def __init__(self, chance, parts, dtype):
        self.chance, (self.buffers, self.nodes, self.inputs, self.outputs) = chance, parts
        self.rows, self.dtype = chance.choice([ALL, SHARE]), dtype
        self.name = self.input(self.rows, "hidden")

    def new(self, *shape, dtype=None):
        name = f"t{len(self.buffers)}"
        self.buffers[name] = graph.Buffer(dtype=dtype or self.dtype, shape=shape)
        return name

    def input(self, *shape):
        self.inputs.append(name := self.new(*shape))
        return name

    def keep(self):
        if self.name not in self.inputs + self.outputs:
            self.outputs.append(self.name)

    def loop(self, extents, loads, more=(), *, stores=None):
        """Load i is term 2i, and as a float 2i + 1. `more` follow them, and the last is stored."""
        terms = []
        for name, index in loads:
            terms.append(Term(op="load", dtype=self.buffers[name].dtype, buffer=name, text=index))
            terms.append(Term(op="cast", dtype="float32", args=(len(terms) - 1,)))
        terms += [Term(op=op, dtype="float32", args=tuple(args), text=text) for op, args, text in more]
        name, index, per_row = stores or (self.new(self.rows, "hidden"), HERE, False)
        terms.append(Term(op="cast", dtype=self.buffers[name].dtype, args=(len(terms) - 1,)))
        store = Store(buffer=name, index=index, value=len(terms) - 1, per_row=per_row)
        self.nodes.append(graph.Loop(extents=extents, terms=tuple(terms), stores=(store,)))
        self.name = self.name if per_row else name
        return name

    def exchange(self, op, send, recv, count, reduction=""):
        def view(name):
            return graph.View(
                buffer=name, shape=(" * ".join(f"({n})" for n in self.buffers[name].shape),), strides=("1",)
            )

        if op == "shift":
            transfers = [
                graph.Transfer(op="recv", send=None, recv=view(recv), count=count, peer="(rank + ranks - 1) % ranks"),
                graph.Transfer(op="send", send=view(send), recv=None, count=count, peer="(rank + 1) % ranks"),
            ]
        else:
            transfers = [graph.Transfer(op=op, send=view(send), recv=view(recv), count=count, reduction=reduction)]
        self.nodes.append(graph.Exchange(transfers=tuple(transfers)))
        return recv

    def bias(self):
        self.loop((self.rows, "hidden"), [(self.name, HERE), (self.input("hidden"), "_1")], [("add", (1, 3), "")])

    def residual(self):
        """In place, on one flat axis."""
        self.outputs.append(state := self.input(self.rows, "hidden"))
        extents = (f"hidden * {self.rows}",)
        self.loop(extents, [(self.name, "_0"), (state, "_0")], [("add", (1, 3), "")], stores=(state, "_0", False))

    def centre(self):
        self.loop((self.rows, "hidden"), [(self.name, HERE)], [("reduce", (1,), "max"), ("sub", (1, 2), "")])

    def roll(self):
        """No rule can take it."""
        self.loop((self.rows, "hidden"), [(self.name, f"(_0 + 1) % ({self.rows}) * hidden + _1")])

    def by_heads(self):
        """Columns become shares of the rows, or the other way round."""
        indices = ["_0 * (hidden / ranks) + _1 * hidden + _2", f"(_0 * ({self.rows}) + _1) * (hidden / ranks) + _2"]
        self.chance.shuffle(indices)
        stores = self.new(self.rows, "hidden"), indices[1], False
        self.loop(("ranks", self.rows, "hidden / ranks"), [(self.name, indices[0])], stores=stores)

    def top_of_all(self):
        stores = self.new(self.rows, dtype="float32"), "_0", True
        top = self.loop((self.rows, "hidden"), [(self.name, HERE)], [("reduce", (1,), "max")], stores=stores)
        self.exchange("all_reduce", top, top, self.rows, "max")
        self.loop((self.rows, "hidden"), [(self.name, HERE), (top, "_0")], [("sub", (1, 3), "")])
        return top

    def collective(self):
        count, op = (
            f"hidden * {self.rows}",
            self.chance.choice(["all_reduce", "reshape", "reshape", "all_to_all", "shift"]),
        )
        reduction = self.chance.choice(["sum", "sum", "avg"])
        if op == "reshape":
            op, self.rows = ("reduce_scatter", SHARE) if self.rows == ALL else ("all_gather", ALL)
            count = f"hidden * {SHARE}"
        in_place = op == "all_reduce" and self.name not in self.inputs + self.outputs and self.chance.random() < 0.6
        recv = self.name if in_place else self.new(self.rows, "hidden")
        count += " / ranks" * (op == "all_to_all")
        self.name = self.exchange(op, self.name, recv, count, reduction if "reduce" in op else "")

    def product(self):
        """By a square matrix, which may be gathered first."""
        weights = (
            self.input("hidden", "hidden") if (own := self.chance.random() < 0.8) else self.new("hidden", "hidden")
        )
        if not own:
            self.exchange("all_gather", self.input("hidden / ranks", "hidden"), weights, "hidden * hidden / ranks")
        strides = ("0", "hidden", "1") if own and self.chance.random() < 0.4 else ("0", "1", "hidden")
        left = graph.View(buffer=self.name, shape=("1", self.rows, "hidden"), strides=("0", "hidden", "1"))
        right = graph.View(buffer=weights, shape=("1", "hidden", "hidden"), strides=strides)
        self.name = self.new(self.rows, "hidden")
        self.nodes.append(graph.Product(inputs=(left, right), outputs=(left.model_copy(update={"buffer": self.name}),)))

    def grow(self, with_product):
        local = [self.bias, self.bias, self.residual, self.centre, self.by_heads, self.roll, self.top_of_all, self.keep]
        main = [self.collective, self.product if with_product else self.collective]
        self.chance.shuffle(main)
        for move in main:
            for each in self.chance.sample(local, self.chance.choice([0, 0, 1, 2] if with_product else [0, 1, 2])):
                each()
            move()
        for each in self.chance.sample(local, self.chance.choice([0, 1, 1, 2])):
            each()
        self.keep()


def random_workload(seed, strands=3):
    chance, parts = random.Random(seed), ({}, [], [], [])
    for number in range(strands):
        Strand(chance, parts, "bfloat16" if number == 0 else chance.choice(["bfloat16", "float32"])).grow(number == 0)
    ranks = chance.choice([2, 2, 4, 4, 3])
    return workload_of(parts, seed, chance, ranks, chance.choice([8 * ranks, 8 * ranks, 24 * ranks, 5 * ranks]))


def workload_of(parts, seed, chance, ranks, hidden):
    """The default shape decides between the mailbox and cells. Only the `sim` shape is meant to be run."""
    buffers, nodes, inputs, outputs = parts

    def spec(name):
        return dict(buffers[name]) | {"ordinary": random.Random(f"{seed} {name}").random() < 0.7}

    # Sums may be rounded in another order, and what follows may add up or subtract values of some size.
    tolerances = {"bfloat16": {"rtol": 0.03, "atol": 0.25 * hidden**0.5}, "float32": {"rtol": 1e-5, "atol": 1e-4}}
    workload = Workload(
        name=f"random_{seed}",
        ranks=(ranks,),
        graph=True,
        shapes={
            "default": {"tokens": ranks * chance.choice([8, 1024, 1024]), "hidden": 256 * ranks},
            "sim": {"tokens": Range(min=ranks, max=ranks * chance.choice([5, 19, 37]), step=ranks), "hidden": hidden},
        },
        inputs={name: InputSpec(**spec(name)) for name in inputs},
        outputs={name: OutputSpec(**spec(name), **tolerances[buffers[name].dtype]) for name in outputs},
        baseline="",
        step_graph=graph.StepGraph(variants=(graph.Variant(buffers=buffers, nodes=tuple(nodes)),)),
    )
    return workload.model_copy(update={"baseline": baseline_source(workload)})


def in_small_pieces(source):
    """So that at the `sim` shape each block of a relay has several pieces, and reuses its cells."""
    for knob, value in {"threads": 32, "resident": 32, "piece_kib": 1}.items():
        source = re.sub(rf"(CUCO_KNOB\(relaying\d*_{knob}), [^)]*\)", rf"\1, {value}, {value})", source)
    return source
