import pytest

from llama_actors.generation.request import Request


@pytest.fixture
def stall_until_cancelled(monkeypatch):
    """Hold a script part-way, so that its reply cannot end before the example has cancelled it."""

    def stall(script, after_tokens):
        def cancel_and_resume(request):
            was_live = not request.ended
            cancel(request)
            if was_live:
                script.resume()

        cancel = Request.cancel
        monkeypatch.setattr(Request, "cancel", cancel_and_resume)
        script.stall(after_tokens=after_tokens)

    return stall
