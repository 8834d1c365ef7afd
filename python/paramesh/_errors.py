"""The errors. The class says what became of the call, and the text says where to look."""


class Error(Exception):
    """A call failed. As itself, it means that the job has ended, or that a port, a file or storage failed."""

    __module__ = "paramesh"


class Refused(Error):
    """The call was turned down, and changed nothing."""

    __module__ = "paramesh"


class PartialPush(Error):
    """Some partitions applied the write, once, and the others refused it."""

    __module__ = "paramesh"


class OutcomeUnknown(Error):
    """Each partition applied the write once or not at all, and there is no telling which."""

    __module__ = "paramesh"


class DataLost(Error):
    """Every copy of some partitions is gone."""

    __module__ = "paramesh"


class Timeout(Error):
    """A wait reached its deadline."""

    __module__ = "paramesh"


class Evicted(Error):
    """This worker is no longer part of the cluster. The outcome of its unanswered writes is unknown."""

    __module__ = "paramesh"
