def reference(xp, inputs, dims):
    q, k, v = (xp.concatenate([rank[name] for rank in inputs], axis=1) for name in "qkv")
    k, v = (xp.repeat(x, dims["heads"] // dims["kv_heads"], axis=0) for x in (k, v))
    ranks = dims["ranks"]
    halves = xp.arange(ranks * dims["length"]).reshape(2 * ranks, -1)
    orders = {"causal": halves, "zigzag": xp.stack([halves[:ranks], halves[ranks:][::-1]], axis=1)}
    outputs = [{} for _ in inputs]
    for name, order in orders.items():
        places = order.reshape(-1)
        scores = xp.where(places[:, None] < places, -xp.inf, 0.2 * q @ k.transpose(0, 2, 1))
        weights = xp.exp(scores - scores.max(axis=2, keepdims=True))
        out = weights @ v / weights.sum(axis=2, keepdims=True)
        for own, rows in zip(outputs, xp.split(out, ranks, axis=1), strict=True):
            own[name] = rows
    return outputs
