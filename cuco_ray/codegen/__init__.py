"""From a step graph to CUDA: each loop as a device functor, and the whole step as a baseline."""
