import pytest

from llama_actors import open_embedder
from tests.embeddings.encoders import write_encoder
from tests.server.serving import serving
from tests.support.driving import open_tiny

HERMES = (
    "{% if tools %}<|im_start|>system\n<tools>{{ tools | tojson }}</tools><|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls or [] %}"
    '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n{{ greeting }}"
    "{% if enable_thinking is true %}<think>\n{% elif enable_thinking is false %}<think>\n\n</think>\n\n"
    "{% endif %}"
)


@pytest.fixture(scope="module")
def anyio_backend():
    """uvicorn and the client need it."""
    return "asyncio"


@pytest.fixture(scope="session")
def encoders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    return write_encoder(folder / "embed.gguf"), write_encoder(
        folder / "rank.gguf", classifier=True, pooling=None
    )


@pytest.fixture(scope="module")
async def models(dense, encoders):
    async with (
        open_tiny(dense, chat_template=HERMES) as model,
        open_embedder(encoders[0], threads=1) as embedder,
        open_embedder(encoders[1], threads=1) as ranker,
    ):
        yield {"chat": model, "org/embed": embedder, "rank": ranker}


@pytest.fixture(scope="module")
def model(models):
    return models["chat"]


@pytest.fixture(scope="module")
async def client(models):
    async with serving(models) as client:
        yield client
