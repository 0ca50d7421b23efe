"""The CPU simulator: it runs a kernel's own source, finds its races and models its time. It needs only g++."""
