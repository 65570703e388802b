"""Errors whose message is written for the user, and shown without a traceback."""


class MinivllmError(Exception):
    """The base of every error that minivllm raises on purpose."""


class SettingsError(MinivllmError):
    """A setting is invalid, or cannot be met on this machine."""


class ModelError(MinivllmError):
    """The model cannot be found, downloaded or run."""


class RequestError(MinivllmError):
    """A request was refused or could not be finished. `param` names the field at fault."""

    retry_after = 1  # seconds, for a 429 or a 503

    def __init__(
        self,
        message: str,
        code: str = "invalid_request",
        param: str | None = None,
        status: int = 400,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.param = param
        self.status = status


def internal_error() -> RequestError:
    """Return what a client is told of a bug. The traceback belongs in the log alone."""
    return RequestError("internal error; see the log", "internal_error", status=500)


def not_finite() -> RequestError:
    cause = "its weights are damaged, or overflow; kv_dtype = fp32 or precision = fp32 may help"
    return RequestError(f"the model gave NaN or infinity: {cause}", "not_finite", status=500)
