"""The Python that every export ships as NAME._runtime. It needs PyTorch and NumPy, and nothing of cuco-ray."""
