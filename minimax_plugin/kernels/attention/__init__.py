"""Block-sparse attention.

`by_tile` gives a tile of neighbouring tokens every block that any of them chose. Where they chose too
differently, it hands the rarer blocks to `by_block`, which gathers each block's tokens instead. `merge` joins
the partial results of the two, or those of a decode that is split over several programs.
"""
