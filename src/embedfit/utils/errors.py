"""Errors that are reported to users."""

from importlib.util import find_spec


class EmbedfitError(ValueError):
    """The base class. A message names the cause, its location and the remedy.

    Source code writes options as command-line flags. The public functions rewrite them as keyword arguments.
    """

    options: tuple[str, ...] = ()
    """The keyword arguments of the failed call that the message names."""
    _command_message: str | None = None

    def get_command_message(self) -> str:
        """Return the message with options written as command-line flags."""
        return self._command_message or str(self)

    def set_python_message(self, message: str, options: tuple[str, ...]) -> None:
        self._command_message = self.get_command_message()
        self.args = (message,)
        self.options = options


class InputError(EmbedfitError):
    """An option, a dataset or a model that the caller passed is invalid."""


class CorruptFileError(EmbedfitError):
    """A file that embedfit stored is damaged."""


class ResourceError(EmbedfitError):
    """Memory, disk space, a lock, a package or a remote service is unavailable."""


class NoPairsError(InputError):
    """The data has no query-document pairs. It may be a corpus without labels."""


def require_extra(module: str, extra: str) -> None:
    """Raise `ResourceError` with the installation command if the optional dependency `module` is missing."""
    if find_spec(module) is None:
        raise ResourceError(
            f"This requires the package {module}. In embedfit's source directory, run: pip install '.[{extra}]'"
        )


def summarize_error(error: BaseException) -> str:
    """Return the first line of another library's error."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
