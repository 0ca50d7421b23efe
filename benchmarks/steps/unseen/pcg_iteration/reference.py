AS_MADE = ["rho"]


def make_inputs(xp, rng, rank, dims):
    """A state near a solve's start: p is about r / diag, and rho, equal on all ranks, about their dot product."""
    shape = (dims["nz"], dims["ny"], dims["nx"])
    r = rng.standard_normal(shape)
    p = (r + 0.3 * rng.standard_normal(shape)) / 7.25
    return {"r": r, "p": p, "rho": xp.full(1, r.size * dims["ranks"] / 7.25)}


def reference(xp, inputs, dims):
    diag, x, r, p = (xp.stack([mine[name] for mine in inputs]) for name in ("diag", "x", "r", "p"))
    rho = xp.stack([mine["rho"] for mine in inputs]).reshape(-1, 1, 1, 1)
    g = xp.pad(p.reshape(-1, dims["ny"], dims["nx"]), 1)
    c = slice(1, -1)
    around = g[:-2, c, c] + g[2:, c, c] + g[c, :-2, c] + g[c, 2:, c] + g[c, c, :-2] + g[c, c, 2:]
    q = diag * p - around.reshape(p.shape)
    pq = float((p * q).sum())
    alpha = rho / pq if pq > 0 else 0 * rho
    dx, dr = alpha * p, alpha * q
    x, r = x + dx, r - dr
    z = r / diag
    rho_next = (r * z).sum().reshape(1)
    kept = xp.where(rho > 0, rho_next / xp.where(rho > 0, rho, 1), 0) * p
    p = z + kept
    ex, er, ep = (1e-12 * float(xp.abs(term).max()) for term in (dx, dr, kept))
    atol = {"x.atol": ex, "r.atol": er, "p.atol": ep + er / 6.5}
    return [{"x": x[i], "r": r[i], "p": p[i], "rho": rho_next, **atol} for i in range(dims["ranks"])]
