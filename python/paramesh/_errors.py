"""The package's exceptions. The class says what happened to the call, and the message says where to look."""


class Error(Exception):
    """The base class. It is raised directly when the job has ended, or when a port, a file or storage failed."""

    __module__ = "paramesh"


class Refused(Error):
    """The call was rejected, and changed nothing."""

    __module__ = "paramesh"


class PartialPush(Error):
    """Some partitions applied the write exactly once, and the others refused it."""

    __module__ = "paramesh"


class OutcomeUnknown(Error):
    """Each partition applied the write either once or not at all, and the worker cannot tell which."""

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
