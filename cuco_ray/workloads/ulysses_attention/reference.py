def make_inputs(xp, rng, rank, dims):
    # Scores spread widely enough that a lost tile of keys shows. Corner cases spread them until exp() overflows
    # unless the largest is subtracted.
    spread = 40 if dims["edge"] % 2 else 2
    shape = (dims["heads"], dims["sequence"] // dims["ranks"], dims["dim"])
    return {"q": spread * rng.standard_normal(shape, dtype=xp.float32)}


def reference(xp, inputs, dims):
    q, k, v = (xp.concatenate([rank[name] for rank in inputs], axis=1) for name in "qkv")
    q *= dims["dim"] ** -0.5
    places = xp.arange(dims["sequence"])
    mask = xp.where(places[:, None] < places, -xp.inf, 0).astype(q.dtype)
    out = xp.empty_like(q)
    for head in range(dims["heads"]):
        shared = head * dims["kv_heads"] // dims["heads"]
        weights = q[head] @ k[shared].T
        weights += mask
        weights -= weights.max(axis=1, keepdims=True)
        xp.exp(weights, out=weights)
        out[head] = weights @ v[shared] / weights.sum(axis=1, keepdims=True)
    return [{"out": rows} for rows in xp.split(out, dims["ranks"], axis=1)]
