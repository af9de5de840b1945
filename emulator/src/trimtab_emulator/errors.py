"""The package's one exception."""


class EmulatorError(RuntimeError):
    """The emulator is not running, or cannot start. The message says what to do about it."""
