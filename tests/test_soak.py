"""A little of each soak run, and proof that the mix's checks are awake."""

import anyio
import pytest

from llama_actors import Message
from tests.speculation.drafters import write_pair
from tests.support.driving import GREEDY, fresh
from tests.support.soak import drills
from tests.support.soak.episode import run_episode
from tests.support.soak.fleet.run import fleet
from tests.support.soak.mix import check_level
from tests.support.soak.oracle import Claim, verify
from tests.support.soak.orders import Order
from tests.support.soak.setting import Setting, write_models
from tests.support.tiny import words

pytestmark = pytest.mark.soak


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return write_models(tmp_path_factory.mktemp("soak"))


@pytest.mark.parametrize(
    "setting",
    [
        Setting(loop="asyncio", isolation="process", replicas=2, slots=2, acts=6),
        Setting(loop="trio", model="dense", speculation="lookup", ram_cache_bytes=0, blows=(1,), acts=6),
    ],
    ids=["MTP, replicas and kills", "threads and the disk"],
)
def test_the_five_promises_hold_through_an_episode_of_the_mix(models, setting):
    counts = run_episode(models, setting, seed=1)
    assert counts["replies compared with an undisturbed model's"] > 20
    assert counts["transcripts read back from the store"] >= 6


@pytest.mark.parametrize("lean", [0.005, 2])
def test_the_oracle_allows_another_token_only_at_a_near_tie(dense, lean):
    async def judge():
        prompt, options = [Message("user", words(5))], {"max_tokens": 1, "logprobs": 2}
        best, second = (await fresh(dense, prompt, **options)).logprobs[0].alternatives
        bias = {second.token: best.logprob - second.logprob - lean}
        order = Order("plain", words(5), GREEDY | options | {"logit_bias": bias})
        return await verify(dense, [Claim(order, [prompt], second.piece.decode(), whole=True)])

    if lean < 1:
        assert anyio.run(judge)["replies that differed, at a near-tie"] == 1
    else:
        with pytest.raises(AssertionError, match="exactness"):
            anyio.run(judge)


def test_steady_growth_is_a_leak_and_a_spike_is_not():
    assert check_level("memory", [100, 104, 190, 101, 103, 100, 180, 105], 32) == (104, 105)
    with pytest.raises(AssertionError, match="leak"):
        check_level("memory", list(range(100, 180, 10)), 32)


@pytest.mark.anyio
async def test_an_mtp_session_is_exact_when_reused_at_once_after_a_cancel_in_any_phase(
    tmp_path, anyio_backend
):
    pair = write_pair("one head", tmp_path)
    assert (await drills.cancel_and_reuse(pair, 20, seed=anyio_backend)).keys() == drills.PHASES.keys()


@pytest.mark.anyio
async def test_no_text_is_repeated_or_missing_when_the_worker_is_killed(tmp_path, anyio_backend):
    assert (await drills.worker_kills(tmp_path, 2, seed=anyio_backend))["streams"] >= 8


def test_no_acknowledged_turn_is_lost_when_the_application_is_killed(tmp_path):
    assert anyio.run(drills.application_kills, tmp_path, 3)["acknowledged"] >= 3


@pytest.mark.postgres
def test_two_workers_keep_their_promises_through_a_kill(tmp_path):
    counts = anyio.run(fleet, tmp_path, 0, 0)
    assert (counts["kills"], counts["turns stored"] > 0) == (1, True)
