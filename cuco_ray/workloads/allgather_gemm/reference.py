def make_inputs(xp, rng, rank, dims):
    hidden = dims["hidden"]
    return {
        "x": rng.standard_normal((dims["tokens"] // dims["ranks"], hidden), dtype=xp.float32),
        "w": lambda: rng.standard_normal((dims["features"] // dims["ranks"], hidden), dtype=xp.float32) * hidden**-0.5,
    }


def reference(xp, inputs, dims):
    x = xp.concatenate([rank["x"] for rank in inputs])
    return [{"y": x @ rank["w"].T} for rank in inputs]
