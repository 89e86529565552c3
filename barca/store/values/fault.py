"""The one error of this package. Where a value would have to change, it is raised instead."""


class ValueFault(Exception):
    """A value cannot be stored or read as asked. The message gives the cause and the fix."""
