"""The streams of one card stand in for ranks: `python -m tests.parallel.fused_streams RANKS WIDTH TOKENS...`."""

import sys

import torch

from tokenloom.kernels.op import Random
from tokenloom.kernels.ops.norm import add_rms_norm
from tokenloom.kernels.ops.reduce_norm import ALL_REDUCE_ADD_NORM, PeerBuffers, ReduceNormCase


def buffers_on_one_card(case, patience):
    memories = [torch.zeros(case.peer_bytes, dtype=torch.uint8, device="cuda") for _ in range(case.ranks)]
    return [PeerBuffers.over(memories, rank, case)._replace(patience=patience) for rank in range(case.ranks)]


def check_replays(ranks, width, sizes):
    """Each replay has new terms, so a stale one shows."""
    case, kernel = ReduceNormCase(ranks=ranks, width=width), ALL_REDUCE_ADD_NORM.kernels[0].function
    random, peers = Random(torch.device("cuda")), buffers_on_one_card(case, patience=2**21)
    weight = random.normal(width, dtype=case.dtype, mean=1.0, std=0.3)
    terms = [random.normal(ranks, tokens, width, dtype=case.dtype) for tokens in sizes]
    starts = [random.normal(tokens, width, dtype=case.dtype) for tokens in sizes]

    def steps_of(rank, buffers):
        results = []
        for own, start in zip(terms, starts, strict=True):
            residual = start.clone()
            results += [kernel(own[rank], weight, 1e-5, residual, None, buffers), residual]
        return torch.cat(results)

    steps_of(0, PeerBuffers.without_peers(0, case, random.device))  # loading a kernel would wait for those that spin
    streams, graphs, results = [torch.cuda.Stream() for _ in range(ranks)], [], []
    for rank, stream in enumerate(streams):
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], stream=stream):
            results.append(steps_of(rank, peers[rank]))

    main, wrong, unequal = torch.cuda.current_stream(), *torch.zeros(2, dtype=torch.int64, device="cuda")
    for replay in range(10_000):
        expected = []
        for own, start in zip(terms, starts, strict=True):
            own.copy_(random.normal(*own.shape, dtype=case.dtype))
            residual = start.float()
            expected += [add_rms_norm(own.float().sum(0), weight, 1e-5, residual), residual]
        for rank in range(replay, replay + ranks):  # each is the last in turn
            streams[rank % ranks].wait_stream(main)
            with torch.cuda.stream(streams[rank % ranks]):
                graphs[rank % ranks].replay()
        for stream in streams:
            main.wait_stream(stream)
        wrong += (~torch.isclose(results[0].float(), torch.cat(expected), rtol=2**-7, atol=1e-4)).sum()
        unequal += (torch.stack(results) != results[0]).sum()
        if replay % 100 in (0, 99):
            assert (replay, wrong.item(), unequal.item()) == (replay, 0, 0)


if __name__ == "__main__":
    ranks, width, *sizes = map(int, sys.argv[1:])
    check_replays(ranks, width, sizes)
