"""The errors that brim expects. Their messages are for users, and need no traceback."""


class SetupError(ValueError):
    """The options, the checkpoint or the machine rule out starting."""


class UsageError(SetupError):
    """The options themselves are refused, whatever the model or the machine."""


class RequestError(ValueError):
    """One request is refused. `param` names the field at fault and `status` is HTTP's."""

    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param = param
        self.status = status


class EngineError(RuntimeError):
    """The engine has died, or could not finish a request."""
