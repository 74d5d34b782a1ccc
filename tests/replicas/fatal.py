"""A host whose process dies the moment that it computes an exclamation mark."""

import os
import signal

from llama_actors.engine.host import ModelHost
from llama_actors.llama.backend import LlamaWeights, ModelHostSpec
from tests.support.tiny import byte_token


class FatalWeights(LlamaWeights):
    def open(self, settings):
        def run_or_die(entries, masks):
            if any(byte_token(ord("!")) in tokens for _, tokens, _ in entries):
                os.kill(os.getpid(), signal.SIGKILL)
            return run(entries, masks)

        context = super().open(settings)
        run, context.run = context.run, run_or_die
        return context


class FatalSpec(ModelHostSpec, frozen=True):
    def build(self, emit):
        return ModelHost(FatalWeights(self.weights), self.weights, emit)
