"""The errors that users see. Each class is one exit status."""


class ImgbuildError(Exception):
    """A failure with a cause and, wherever one is known, a remedy."""

    exit_code = 1

    def __init__(self, message: str, remedy: str = "") -> None:
        super().__init__(message, remedy)
        self.message = message
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.message}\n{self.remedy}" if self.remedy else self.message


class Refused(ImgbuildError):
    """The stack cannot work, a probe failed, the gate refused, or a check found drift."""

    exit_code = 1


class BadInput(ImgbuildError):
    """Bad usage, or a bad spec, lock or template."""

    exit_code = 2


class SurroundingsError(ImgbuildError):
    """The engine, the network or the disk failed."""

    exit_code = 3
