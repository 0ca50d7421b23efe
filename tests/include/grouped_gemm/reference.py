def make_inputs(xp, rng, rank, dims):
    m, n, k = dims["m"], dims["n"], dims["k"]
    cut = int(rng.integers(0, m + 1))
    return {
        "b": rng.standard_normal((3, 2 * n, k), dtype=xp.float32) * k**-0.5,
        "starts": xp.asarray([0, cut if rank else cut // 2, cut, m], dtype=xp.int32),  # rank 1 has an empty group
    }


def reference(xp, inputs, dims):
    outputs = []
    for own in inputs:
        starts = own["starts"].tolist()
        plain = xp.concatenate([own["a"][starts[g] : starts[g + 1]] @ own["b"][g].T for g in range(3)])
        gate, up = xp.split(plain, 2, axis=1)
        outputs.append({"plain": plain, "gated": gate / (1 + xp.exp(-gate)) * up, "last_column": plain[:, -1]})
    return outputs
