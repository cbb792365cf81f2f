"""Parallel map and reduce, on local workers or on a Dask cluster."""

from speakerid.parallel.blas import limit_blas_threads
from speakerid.parallel.local import Workers, configure_batch_process

__all__ = ["Workers", "configure_batch_process", "limit_blas_threads"]
