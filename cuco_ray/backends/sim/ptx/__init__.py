"""Inline PTX, translated into calls of the simulator's runtime."""
