def make_inputs(xp, rng, rank, dims):
    image, noise = (rng.standard_normal((dims["batch"], dims["dim"]), dtype=xp.float32) for _ in range(2))
    return {"image": image, "text": 0.5 * image + noise}


def unit(xp, x):
    x = x.astype(xp.float64)
    return (x / xp.maximum(xp.sqrt((x * x).sum(1, keepdims=True)), 1e-12)).astype(xp.float32)


def reference(xp, inputs, dims):
    batch, total = dims["batch"], dims["batch"] * dims["ranks"]
    texts = xp.concatenate([unit(xp, mine["text"]) for mine in inputs])
    rows, outputs, loss, loss_variance = xp.arange(batch), [], 0.0, 0.0
    for rank, mine in enumerate(inputs):
        image = unit(xp, mine["image"])
        cosine = image @ texts.T
        sign = xp.ones_like(cosine)
        sign[rows, rank * batch + rows] = -1
        z = sign * (mine["scale"] * cosine + mine["bias"])
        p = 1 / (1 + xp.exp(-z))
        loss += float(xp.log1p(xp.exp(z)).sum(dtype=xp.float64))
        # A logit's error: the cosine's rounding, and six deviations of the sum of its operands' roundings.
        error = mine["scale"] * 2.0**-8 * (xp.abs(cosine) + 4 * xp.sqrt((image * image) @ (texts * texts).T))
        outputs.append({"dlogits": sign * p, "dlogits.atol": p * (1 - p) * xp.expm1(error)})
        loss_variance += float(((p * error).sum(1, dtype=xp.float64) ** 2).sum())
    for mine in outputs:
        mine.update({"loss": xp.full(1, loss / total), "loss.atol": 2 * loss_variance**0.5 / total})
    return outputs
