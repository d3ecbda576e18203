"""The ranks of an MPI job, summing together. Left to itself, MPI waits for ever for a rank that has ended."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from basalt_compile.errors import GraphError, ParameterError, import_extra
from basalt_compile.graph.dtypes import Array

_groups: list[Ranks] = []


def _running_mpi() -> Any:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi if mpi and mpi.Is_initialized() and not mpi.Is_finalized() else None


def _abort() -> None:
    if (mpi := _running_mpi()) and mpi.COMM_WORLD.size > 1:
        sys.stdout.flush()
        sys.stderr.flush()
        mpi.COMM_WORLD.Abort(1)


def abort_on_uncaught_exception() -> None:
    """After an uncaught exception has been printed, end the MPI job, if this process is one of several in one."""
    show = sys.excepthook

    def hook(*exception: Any) -> None:
        try:
            show(*exception)
        finally:
            _abort()

    sys.excepthook = hook


class Ranks:
    """A private copy of a communicator.

    At exit each rank tells the next how many sums it took part in. If that one is waiting in a later sum, the sum
    can never finish, so it ends the job. This catches `sys.exit`, and a rank that leaves its loop without `join`.
    """

    def __init__(self, comm: Any = None) -> None:
        self._mpi = import_extra("mpi4py.MPI", "mpi")
        if comm is not None and not isinstance(comm, self._mpi.Intracomm):
            raise ParameterError(f"comm must be a communicator from mpi4py, not {type(comm).__name__}")
        self.comm = (self._mpi.COMM_WORLD if comm is None else comm).Dup()
        self.rank, self.size = self.comm.rank, self.comm.size
        self._process, self._previous = os.getpid(), (self.rank - 1) % self.size
        self._sums, self._previous_sums = np.zeros(1, np.int64), np.zeros(1, np.int64)
        self._farewell = self.comm.Irecv(self._previous_sums, self._previous)
        _groups.append(self)

    def sum(self, values: Array) -> None:
        """Replace an array by its sum over the ranks."""
        self._sums += 1
        request = self.comm.Iallreduce(self._mpi.IN_PLACE, values)
        self._mpi.Request.Waitany([request, self._farewell])
        if not self._farewell and self._previous_sums < self._sums:  # a request is false once it is complete
            print(
                f"basalt: rank {self._previous} has exited, but rank {self.rank} is waiting for it; ending the job. If "
                "the ranks have different numbers of batches, put the loop in `with step.join():`, or use fit.",
                file=sys.stderr,
            )
            _abort()
        request.Wait()

    def gathered(self, value: Any) -> list[Any]:
        """Each rank's value."""
        self.sum(np.zeros(1))  # which notices a rank that has exited
        return list(self.comm.allgather(value))

    def from_first(self, action: Callable[[], Any]) -> Any:
        """Do something on the first rank, and give every rank its result or its error."""
        result, failure = None, None
        try:
            result = None if self.rank else action()
        except Exception as error:  # the other ranks are waiting
            failure = error
        if cause := self.gathered(failure and f"{type(failure).__name__}: {failure}")[0]:
            raise failure or GraphError(f"rank 0 failed: {cause}")
        # Unlike the communicator's own `bcast`, this one takes more than 2 GiB.
        return import_extra("mpi4py.util.pkl5", "mpi").Intracomm(self.comm).bcast(result)


@atexit.register
def _say_farewell() -> None:
    groups = [group for group in _groups if group._process == os.getpid()]  # the child of a fork is no rank
    if groups and (mpi := _running_mpi()):
        sent = [group.comm.Isend(group._sums, (group.comm.rank + 1) % group.comm.size) for group in groups]
        mpi.Request.Waitall([*sent, *(group._farewell for group in groups)])
