"""Slows engines in any process of this machine, so that a test can act in the middle of a reply."""

import os
import time
from contextlib import contextmanager
from pathlib import Path

from llama_actors.engine.host import ModelHost
from llama_actors.llama.backend import LlamaWeights, ModelHostSpec


def _lever(model_path):
    return Path(os.fsdecode(model_path)).with_suffix(".slow")


@contextmanager
def slow_motion(model):
    (lever := _lever(model.info.path)).touch()
    try:
        yield
    finally:
        lever.unlink()


class BrakedWeights(LlamaWeights):
    def open(self, settings):
        context, lever = super().open(settings), _lever(self.settings.parts[0])
        run = context.run
        context.run = lambda *arguments: (time.sleep(0.1 * lever.exists()), run(*arguments))[1]
        return context


class BrakedSpec(ModelHostSpec, frozen=True):
    def build(self, emit):
        return ModelHost(BrakedWeights(self.weights), self.weights, emit)
