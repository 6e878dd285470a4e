"""Argument errors that also derive from ``RuntimeError``, which PyTorch raises."""


class ArgumentValueError(ValueError, RuntimeError):
    """An argument has a value that the operation cannot take."""


class ArgumentTypeError(TypeError, RuntimeError):
    """An argument has a type or dtype that the operation cannot take."""


def as_runtime_error(error: ValueError | TypeError) -> Exception:
    kind = ArgumentValueError if isinstance(error, ValueError) else ArgumentTypeError
    return kind(*error.args).with_traceback(error.__traceback__)
