"""A ring whose workers are threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

from tensorkiln.collective.ring import Ring


def on_ring(size, work):
    """Each worker's future, once all have ended."""
    addresses, barrier = [None] * size, threading.Barrier(size)

    def member(rank):
        def meet(address):
            addresses[rank] = address
            barrier.wait(60)
            return addresses

        ring = Ring(rank, size)
        try:
            ring.connect("127.0.0.1", b"s" * 32, 30, meet)
            return work(ring)
        finally:
            ring.close()

    with ThreadPoolExecutor(size) as pool:
        return [pool.submit(member, rank) for rank in range(size)]
