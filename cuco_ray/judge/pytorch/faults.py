"""What a step may do that the front end cannot follow. `Script` adds the line."""

FOR_A_MODULE = (
    "Pass its weights as a dict, such as `dict(module.named_parameters())`, and call "
    "`torch.func.functional_call(module, weights, (x,))`."
)


class Unsupported(Exception):
    """The function does what no baseline can be generated for. The message says what, and the way forward."""


class Unrunnable(Unsupported):
    """Nor can it be a reference, so a model cannot help."""
