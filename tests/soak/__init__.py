"""The soak test: real processes in network namespaces of their own, trained through random faults."""


class Failure(Exception):
    """The soak did not pass. Its text is one line that names the cause."""
