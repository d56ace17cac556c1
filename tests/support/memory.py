"""Measures the memory that Python keeps."""

import gc
import tracemalloc


def growth_after_settling(work, settling, more):
    """The bytes that `work(more)` keeps, once `work(settling)` has filled any cache."""

    def bytes_after(count):
        work(count)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        settled = bytes_after(settling)
        return bytes_after(more) - settled
    finally:
        tracemalloc.stop()
