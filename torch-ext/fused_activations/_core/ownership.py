"""Tells our own methods from those of the user or of another library."""

_PRIVATE_MODULES = f"{__name__.rpartition('._core.')[0]}."


def is_ours(function: object) -> bool:
    """Whether `function` is a method that this build of the package defines."""
    return (getattr(function, "__module__", None) or "").startswith(_PRIVATE_MODULES)


def only_fuses(function: object) -> bool:
    """Whether `function` is ours, and computes the same as the method that it has replaced.

    The others of ours always compute one function, whatever they replaced, and carry it as `plain`.
    """
    return is_ours(function) and not hasattr(function, "plain")
