"""The GEMM for Hopper, in Gluon: 16-bit, fp8 (W8A8) and 4-bit weights; dense, or in groups by expert.

A program stays on its SM and works through a run of steps, where a step is one tile's next columns. Its warps are
specialised: one loads weights by TMA, one loads activations, and one or two warpgroups multiply their share of the
rows. A ring of stages joins them. The weights of a dense matrix fill the ring while the kernel before still runs.

With few tiles the steps are dealt out evenly, whatever the shape (stream-K). A program that begins inside a tile hands
its partial sum to the one that began the tile, which waits for it.
"""
