"""The errors that normkit raises."""


class ArgumentError(ValueError, RuntimeError):
    """Bad input. torch raises either base class for the same mistakes, so existing handlers keep working."""


class BackendError(RuntimeError):
    """The backend chosen with `normkit.backend` cannot serve the call."""


class RewriteError(RuntimeError):
    """A rewrite changed the model's results, and was undone."""
