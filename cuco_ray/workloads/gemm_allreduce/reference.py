def make_inputs(xp, rng, rank, dims):
    k = dims["inner"] // dims["ranks"]
    return {
        "x": rng.standard_normal((dims["tokens"], k), dtype=xp.float32),
        "w": rng.standard_normal((dims["hidden"], k), dtype=xp.float32) * dims["inner"] ** -0.5,
    }


def reference(xp, inputs, dims):
    total = sum(rank["x"] @ rank["w"].T for rank in inputs)
    return [{"y": total} for _ in inputs]
