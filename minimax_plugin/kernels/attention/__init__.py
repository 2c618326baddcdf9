"""Block-sparse attention. `launch` picks among these kernels.

Q-major (`q_major`, `q_major_sm90`) serves prefill and verification. `tiles` cuts each request into tiles of
neighbouring tokens, and a tile attends to the union of its tokens' blocks (`block_list`). If that union is
too long, the blocks that few tokens chose overflow to the kv-major kernel (`kv_major`, `kv_major_sm90`),
which loads each block once and gathers the queries that chose it. On Hopper, decode runs split-KV
(`split_kv_sm90`). `merge` combines partial results by their log-sum-exp.

The block table arrives as `Requests.block_table`, and the step plan passes it as `block_table`. A kernel
takes it as `block_table_ptr`, with the strides from `paging.table_arguments`, and wraps those in a
`paging.BlockTable`. It is read in three places: `tiles.build_block_list`, `kv_major` and `split_kv_sm90`.
"""
