"""A mesh whose workers are threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

from tensorkiln.collective.mesh import Mesh


def on_mesh(size, work):
    """Each worker's future, once all have ended."""
    addresses, barrier = [None] * size, threading.Barrier(size)

    def member(rank):
        def meet(address):
            addresses[rank] = address
            barrier.wait(60)
            return addresses

        mesh = Mesh(rank, size)
        try:
            mesh.connect("127.0.0.1", b"s" * 32, 30, meet)
            return work(mesh)
        finally:
            mesh.close()

    with ThreadPoolExecutor(size) as pool:
        return [pool.submit(member, rank) for rank in range(size)]
