"""What HTTP costs: `llama-actors serve` against the same model inside the application."""

from benchmarks.generation import RATE, eight_streams_rate, one_stream_rate
from benchmarks.harness import Contenders, Figures, Setup, workload
from benchmarks.peers import Peer, contending, open_our_server, open_ours


@workload("server", seconds=28)
def overhead(setup: Setup) -> Contenders:
    """The server

    `llama-actors serve`, with its client on the same cores, against the same model inside the application.
    Each has its default isolation: a process for the server, and a thread in the application.
    """

    async def measure(peer: Peer, number: int) -> Figures:
        return {
            f"one stream, {RATE}": (await one_stream_rate(peer, number))[RATE],
            f"eight streams, {RATE}": (await eight_streams_rate(peer, number))[RATE],
        }

    return {
        "server": contending(open_our_server(setup), measure),
        "in process": contending(open_ours(setup), measure),
    }
