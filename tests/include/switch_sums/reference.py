def reference(xp, inputs, dims):
    return [{f"{name}_sum": sum(rank[name] for rank in inputs) for name in "abc"} for _ in inputs]
