"""The errors that Sartor raises for bad input or a failing device."""


class SartorError(Exception):
    """The base of every error that Sartor raises on purpose."""


class ModelError(SartorError):
    """The model cannot be read, or contradicts itself."""


class UnsupportedError(SartorError):
    """The model is sound, but needs something that Sartor or the chosen back ends lack."""


class InputError(SartorError):
    """An input or an option has the wrong name, type, shape or value."""


class BackendError(SartorError):
    """A back end cannot start, or failed while it ran."""


class LimitError(SartorError):
    """The model asks for more than its limits allow, or than the host has."""

    limit = ""  # the name of the field of `Limits`, if it is past one


# This starts the message for a bad file that failed in a way which no specific check foresaw.
UNFORESEEN = "its contents make no sense"
_LONGEST_NAME = 100


def quoted(name: str) -> str:
    """Quotes a name for a message.

    A long one loses its middle, since converters join the names of the layers that they fuse.
    """
    if len(name) > _LONGEST_NAME:
        name = f"{name[: _LONGEST_NAME // 2]}...{name[-_LONGEST_NAME // 2 :]}"
    return repr(name)
