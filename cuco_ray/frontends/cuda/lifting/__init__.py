"""Lifts a step out of a program that the interpreter has run, and makes a workload of it. `port.port` is the way in."""
