"""A rule is a module with a `NAME` and `match(step, at)`, which is asked about each exchange that is still free.

It gives a Fusion, or None if its pattern is not there. It raises Misfit if something else prevents it.
"""
