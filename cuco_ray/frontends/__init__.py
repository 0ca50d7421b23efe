"""A user's own code in, a workload out."""
