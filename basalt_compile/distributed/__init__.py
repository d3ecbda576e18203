"""Data-parallel training over MPI. Importing this makes an uncaught exception in one rank end the whole job."""

from basalt_compile.distributed.ranks import abort_on_uncaught_exception
from basalt_compile.distributed.step import DataParallel, data_parallel

__all__ = ["DataParallel", "data_parallel"]

abort_on_uncaught_exception()
