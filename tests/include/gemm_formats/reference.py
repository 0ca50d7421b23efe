def make_inputs(xp, rng, rank, dims):
    return {
        name: 0.25 + rng.random(dims[size], dtype=xp.float32) for name, size in [("a_scales", "m"), ("b_scales", "n")]
    }


def reference(xp, inputs, dims):
    outputs = []
    for own in inputs:
        biased = xp.maximum(own["a16"][::-1].reshape(dims["m"], -1) @ own["b16"] + own["b_scales"], 0)
        scaled = own["a8"] @ own["b8"].T * own["a_scales"][:, None] * own["b_scales"]
        total = own["total"] + own["a"].T @ own["b"]
        outputs.append({"scaled": scaled, "biased": xp.stack([biased, biased[::-1]]), "total": total})
    return outputs
