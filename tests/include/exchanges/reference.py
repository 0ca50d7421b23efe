def collectives(xp, xs, rank):
    """All-gather of the first row, all-to-all, all-reduce and reduce-scatter."""
    return [xp.stack([x[0] for x in xs]), xp.stack([x[rank] for x in xs]), sum(xs), sum(xs)[rank : rank + 1]]


def reference(xp, inputs, dims):
    outputs = []
    for rank, own in enumerate(inputs):
        hooked = collectives(xp, [peer["x"] + peer["bias"] for peer in inputs], rank)
        hooked = xp.concatenate([result + own["bias"][: len(result)] for result in hooked])
        plain = xp.concatenate(collectives(xp, [peer["x"] for peer in inputs], rank))
        outputs.append({"hooked": hooked, "plain": plain, "pulled": inputs[rank - 1]["x"][:3]})
    return outputs
