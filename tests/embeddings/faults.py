"""A host that fails on chosen words. A worker process imports this, so it imports little."""

import os
import signal
import threading

from llama_actors.llama.embedder import PoolHostSpec

TOKENS = {word: number for number, word in enumerate(["nan", "raise", "abort", "hang", "hold"], 5)}


class Bench:
    """What a test sees of the workers in its own process, and its way to keep one busy."""

    def __init__(self):
        self.batches = []
        self.threads = []
        self.released = threading.Event()


bench = Bench()


class FaultyEmbedder:
    def __init__(self, real):
        self._real = real

    def __getattr__(self, name):
        return getattr(self._real, name)

    def set_threads(self, threads):
        bench.threads.append(threads)
        self._real.set_threads(threads)

    def embed(self, texts):
        bench.batches.append(texts)
        present = {number for text in texts for number in text}
        if TOKENS["raise"] in present:
            raise RuntimeError("the text said so")
        if TOKENS["abort"] in present:
            os.kill(os.getpid(), signal.SIGKILL)
        if TOKENS["hang"] in present:
            threading.Event().wait()
        if TOKENS["hold"] in present:
            bench.released.wait(30)
        return self._real.embed(texts)


class FaultySpec(PoolHostSpec, frozen=True):
    def open(self, weights, threads):
        return FaultyEmbedder(super().open(weights, threads))
