"""The errors that normkit raises."""


class ArgumentError(ValueError, RuntimeError):
    """Bad input. It is both a `ValueError` and a `RuntimeError`, since torch raises either for the same mistakes."""


class BackendError(RuntimeError):
    """The backend chosen with `normkit.backend` cannot serve the call."""


class FallbackWarning(RuntimeWarning):
    """Something that normkit stands on is missing or broken, so a slower way serves. The results stay right."""


class RewriteError(RuntimeError):
    """A rewrite changed the model's results on the example, and was undone."""
