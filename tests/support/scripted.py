"""A backend with no weights, which checks everything that llama.cpp would punish.

Its next token is a hash of all that the sequence holds, so any state that is stale, missing or another
request's changes the output. It counts KV cells one by one, as a check on the cache's own accounting.
"""

import itertools
import pickle
import zlib

from llama_actors.engine.backend import StateLost
from llama_actors.engine.cache.index import pack
from llama_actors.engine.protocol import Limits

END = 0


def next_token(tokens, seed, produced):
    """Few distinct tokens, so that lookup drafts often match."""
    number = zlib.crc32(pack([*tokens, seed, produced]).tobytes())
    return END if number % 61 == 0 else 1 + number % 3


def piece(token, special=False):
    return b"?ab\xc3"[token : token + 1] + b"\xa9" * (token == 3)


class ScriptedBackend:
    """`fault(name)` is asked before each operation that can fail."""

    end_tokens = frozenset({END})
    pulse = 0

    def __init__(self, limits: Limits, fault=lambda name: False, choose=next_token, piece=piece):
        self.limits = limits
        self.piece = piece
        self.tokens = [[] for _ in range(limits.slots + limits.idle_slots)]
        self.cells = [[] for _ in range(limits.slots + limits.idle_slots)]
        self.batches, self.attended, self.saved, self.restored = [], [], [], []
        self.interrupted = False
        self._fault, self._choose = fault, choose
        self._samplers = {}
        self._new_cells = itertools.count()
        self._last_run = []

    @property
    def cells_used(self):
        return len(set().union(*self.cells))

    def set_interrupted(self, value):
        self.interrupted = value

    def start_sampling(self, slot, sampling, history, produced):
        self._samplers[slot] = [sampling.seed, produced]

    def draft(self, requests):
        drafts = []
        for slot, pending, count in requests:
            assert count <= self.limits.draft_tokens
            (seed, produced), tokens = self._samplers[slot], [*self.tokens[slot], pending]
            for ahead in range(count):
                tokens.append(1 if self._fault("draft") else self._choose(tokens, seed, produced + ahead))
            drafts.append(tokens[len(tokens) - count :])
        return drafts

    def run(self, entries, masks):
        rows = sum(len(tokens) for _, tokens, _ in entries)
        if self.limits.pads_drafts:
            drafting = [samples for _, _, samples in entries if samples > 1]
            rows += max(drafting, default=0) * len(drafting) - sum(drafting)
        assert 0 < rows <= self.limits.batch_size
        assert len({slot for slot, _, _ in entries}) == len(entries) <= self.limits.slots
        assert self.cells_used + rows <= self.limits.cache_size
        if self._fault("crash"):
            raise RuntimeError("scripted crash")
        if self._fault("full"):
            return "full", []
        if self.interrupted:
            return "interrupted", []
        self.batches.append(entries)
        self.attended.append(
            sum(len(new) * (len(self.tokens[slot]) + len(new) / 2) for slot, new, _ in entries)
        )
        self._last_run = entries
        return "done", [self._run_entry(*entry) for entry in entries]

    def commit(self, dropped):
        for (slot, _, samples), count in zip(self._last_run, dropped, strict=True):
            assert count <= max(samples - 1, 0)
            self._cut(slot, len(self.tokens[slot]) - count)
        self._last_run = []

    def rewind(self, slot, length, checkpoint):
        if length and not self.limits.cache.rewinds:
            assert pickle.loads(checkpoint) == self.tokens[slot][:length]
        self._cut(slot, length)

    def copy(self, source, target):
        assert self.limits.cache.shares
        self._cut(target, 0)
        if self._fault("state"):
            raise StateLost("scripted loss")
        self.tokens[target], self.cells[target] = self.tokens[source].copy(), self.cells[source].copy()

    def save(self, slot, start, end):
        assert 0 <= start < end <= len(self.tokens[slot])
        assert self.limits.cache.rewinds or end - start == len(self.tokens[slot])
        self.saved.append((start, end))
        return pickle.dumps(
            (start, zlib.crc32(pack(self.tokens[slot][:start])), self.tokens[slot][start:end])
        )

    def checkpoint(self, slot):
        assert self.tokens[slot]
        return pickle.dumps(self.tokens[slot])

    def restore(self, slot, state, keep):
        assert self.limits.cache.rewinds or not keep
        if self._fault("state"):
            self._cut(slot, 0)
            raise StateLost("scripted loss")
        self._cut(slot, keep)
        start, earlier, tokens = pickle.loads(state)
        assert start <= keep < start + len(tokens)
        assert earlier == zlib.crc32(pack(self.tokens[slot][:start]))
        assert self.tokens[slot][start:] == tokens[: keep - start]
        assert self.cells_used + len(tokens) <= self.limits.cache_size
        self.restored.append((start, start + len(tokens)))
        self._append(slot, tokens[keep - start :])

    def _run_entry(self, slot, tokens, samples):
        self._append(slot, tokens)
        assert len(self.tokens[slot]) < self.limits.context_size
        results, held = [], self.tokens[slot]
        for end in range(len(held) - samples + 1, len(held) + 1):
            sampler = self._samplers[slot]
            results.append((self._choose(held[:end], *sampler), 0.0, []))
            sampler[1] += 1
            if held[end : end + 1] != [results[-1][0]]:
                break
        return results

    def _append(self, slot, tokens):
        self.tokens[slot] += tokens
        self.cells[slot] += itertools.islice(self._new_cells, len(tokens))

    def _cut(self, slot, length):
        assert length <= len(self.tokens[slot])
        del self.tokens[slot][length:], self.cells[slot][length:]
