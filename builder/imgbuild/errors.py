"""The errors that users see. Each class is one exit status."""


class ImgbuildError(Exception):
    """A failure with a cause and, wherever one is known, a remedy."""

    exit_code = 1
    packages: tuple[str, ...] = ()
    """The entries that the remedy would add to the spec's `packages`, if that is all there is to do."""

    def __init__(self, cause: str, remedy: str = "", *, origin: object = None) -> None:
        super().__init__(cause, remedy)
        self.origin = origin
        """The file and line that is at fault, if one is."""
        self.cause = cause
        self.remedy = remedy
        self.message = f"{origin}: {cause}" if origin else cause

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
