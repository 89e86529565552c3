"""Define the error that is raised where a value could not be stored or read unchanged."""


class ValueFault(Exception):
    """A value cannot be stored or read as asked. The message gives the cause and the fix."""


class Unwritable(OSError):
    """The disk refused a result. Unlike another `OSError` from a query, this is no fault of the step's."""
