"""The exceptions that commands turn into a message and a non-zero exit."""


class InputError(ValueError):
    """A file or setting cannot be used. The message names it and gives the cause."""


class OverwriteError(Exception):
    """Writing an output would destroy a user's file. Unlike an `InputError`, it never becomes an `error` row."""
