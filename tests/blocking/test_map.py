import itertools
import sqlite3
from contextlib import closing

import pytest

from llama_actors import InvalidConstraint, blocking
from tests.blocking.test_blocking import echo, until


def test_prompts_and_their_messages_are_read_on_the_callers_thread():
    with closing(sqlite3.connect(":memory:")) as database, blocking.open_model(echo(), slots=1) as model:

        def messages(number):
            for (text,) in database.execute("SELECT ?", [str(number)]):
                yield {"role": "nobody" if number == 20 else "user", "content": text}

        prompts = (messages(database.execute("SELECT ?", [number]).fetchone()[0]) for number in range(40))
        with model.map(prompts, type=int, on_error="return") as stream:
            results = list(stream)
    assert [result.reply and result.reply.value for result in results] == [*range(20), None, *range(21, 40)]
    assert "nobody" in str(results[20].error)


def test_an_endless_source_is_read_only_a_little_ahead_and_leaving_cancels():
    (script := echo()).stall(after_tokens=2)
    read = itertools.count()
    with blocking.open_model(script, slots=1) as model:
        with model.map("a" for _ in read) as results:
            assert next(results).reply.text == "a"
            until(lambda: len(script.prompts) == 3)
        model.stats()  # The loop has now been told that the block was left.
        script.resume()
        until(lambda: model.stats().active == model.stats().queued == 0)
    assert (next(read), len(script.prompts), list(results)) == (16, 3, [])


def test_errors_come_after_the_results_before_them():
    with blocking.open_model(echo()) as model:
        for prompts, error in [
            ((str(1 // number) for number in (1, 0)), ZeroDivisionError),
            (["1", 2], TypeError),
        ]:
            with model.map(prompts) as results:
                assert next(results).reply.text == "1"
                with pytest.raises(error):
                    next(results)
        with pytest.raises(InvalidConstraint):
            list(model.map(["a"], type=complex, on_error="return"))


def test_a_map_keeps_its_model_open():
    results = blocking.open_model(echo()).map(["a", "b"])
    assert [result.reply.text for result in results] == ["a", "b"]
