"""The ranks of an MPI job, summing together. Left to itself, MPI waits for ever for a rank that has ended."""

from __future__ import annotations

import atexit
import os
import sys
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError, import_extra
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
    can never finish, so it ends the job. This catches `sys.exit`, and a rank that has fewer batches than the others.
    """

    def __init__(self, comm: Any = None, sums_per_step: int = 1) -> None:
        self._sums_per_step = sums_per_step
        self._mpi = import_extra("mpi4py.MPI", "mpi")
        if comm is not None and not isinstance(comm, self._mpi.Intracomm):
            raise ParameterError(f"comm must be a communicator from mpi4py, not {type(comm).__name__}")
        self.comm = (self._mpi.COMM_WORLD if comm is None else comm).Dup()
        self._process, self._previous = os.getpid(), (self.comm.rank - 1) % self.comm.size
        self._sums, self._previous_sums = np.zeros(1, np.int64), np.zeros(1, np.int64)
        self._farewell = self.comm.Irecv(self._previous_sums, self._previous)
        _groups.append(self)

    def sum(self, values: Array) -> None:
        """Replace an array by its sum over the ranks."""
        self._sums += 1
        request = self.comm.Iallreduce(self._mpi.IN_PLACE, values)
        self._mpi.Request.Waitany([request, self._farewell])
        if not self._farewell and self._previous_sums < self._sums:  # a request is false once it is complete
            steps = self._previous_sums[0] // self._sums_per_step
            print(
                f"basalt: rank {self._previous} has exited after {steps} steps, but rank "
                f"{self.comm.rank} has more. Every rank must take the same number of steps; ending the job.",
                file=sys.stderr,
            )
            _abort()
        request.Wait()


@atexit.register
def _say_farewell() -> None:
    groups = [group for group in _groups if group._process == os.getpid()]  # the child of a fork is no rank
    if groups and (mpi := _running_mpi()):
        sent = [group.comm.Isend(group._sums, (group.comm.rank + 1) % group.comm.size) for group in groups]
        mpi.Request.Waitall([*sent, *(group._farewell for group in groups)])
