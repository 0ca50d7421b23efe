def scale(x, gain):
    return x * gain
