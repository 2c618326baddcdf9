"""Block-sparse attention.

`tiles` cuts the requests into tiles of neighbouring tokens, and `by_tile` gives each tile every block that
any of its tokens chose. Where they chose too differently, the rarer blocks are handed to `by_block`, which
gathers each block's tokens instead. `merge` joins the partial results of the two, or those of a tile that is
split over several programs.
"""
