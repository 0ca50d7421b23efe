"""Runs a CUDA program on symbols, to learn what reaches a step and what the step does to memory.

Nothing is compiled or executed. A value that only the running program knows is a symbol, and both sides of a branch
on it are followed. `interpreter.Interpreter` is the way in.
"""
