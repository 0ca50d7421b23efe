def make_inputs(xp, rng, rank, dims):
    # Hopper's fp8 sums keep about 14 bits. Halves from -2 to 2 sum exactly in those, so any error is the kernel's.
    made = {}
    for name, rows in [("a", dims["m"]), ("b", dims["n"])]:
        made[f"{name}8"] = xp.floor(9 * rng.random((rows, dims["k"]), dtype=xp.float32)) / 2 - 2
        made[f"{name}_scales"] = 0.25 + rng.random(rows, dtype=xp.float32)
    return made


def reference(xp, inputs, dims):
    outputs = []
    for own in inputs:
        biased = xp.maximum(own["a16"][::-1].reshape(dims["m"], -1) @ own["b16"] + own["b_scales"], 0)
        scaled = own["a8"] @ own["b8"].T * own["a_scales"][:, None] * own["b_scales"]
        total = own["total"] + own["a"].T @ own["b"]
        outputs.append({"scaled": scaled, "biased": xp.stack([biased, biased[::-1]]), "total": total})
    return outputs
