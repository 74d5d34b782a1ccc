import pytest

from tests.support import soak

pytestmark = pytest.mark.anyio


async def test_an_mtp_session_is_exact_when_reused_at_once_after_a_cancel_in_any_phase(
    tmp_path, anyio_backend
):
    assert (await soak.cancels(tmp_path, 200, seed=anyio_backend)).keys() == soak.PHASES.keys()


async def test_no_text_is_repeated_or_missing_when_the_worker_is_killed(tmp_path, anyio_backend):
    assert (await soak.worker_kills(tmp_path, 4, seed=anyio_backend))["streams"] >= 8


async def test_no_acknowledged_turn_is_lost_when_the_application_is_killed(tmp_path, anyio_backend):
    assert (await soak.application_kills(tmp_path, 3, seed=anyio_backend))["acknowledged"] >= 3
