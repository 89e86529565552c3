"""The HTTP status of each error. The body is the envelope that the CLI prints."""

from barca.errors import BarcaError, Conflict, NotFound, UsageError


class HttpError(UsageError):
    """An error that only the server raises, with its own status."""

    def __init__(self, status: int, message: str, remediation: str) -> None:
        super().__init__(message, remediation)
        self.status = status
        if status >= 500:
            self.kind, self.code = BarcaError.kind, BarcaError.code


def status_of(error: BarcaError) -> int:
    if isinstance(error, HttpError):
        return error.status
    statuses = ((NotFound, 404), (Conflict, 409), (UsageError, 400))
    return next((status for kind, status in statuses if isinstance(error, kind)), 500)
