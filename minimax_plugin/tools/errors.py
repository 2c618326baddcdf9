"""How a command says that it could not run."""


class CannotRun(Exception):
    """Shown as a message without a traceback. The command exits with 2."""
