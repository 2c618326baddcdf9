"""`sglang` that can verify n-gram drafts with M3.

After a step SGLang moves accepted tokens into place, which M3's cache cannot do. Drafts that form a
single chain are in place already, so here the move does nothing.
"""

from sglang.srt.mem_cache.memory_pool import MiniMaxSparseKVPool

if __name__ in ("__main__", "__mp_main__"):  # A spawned worker imports this under the second name.
    MiniMaxSparseKVPool.move_kv_cache = lambda self, *args, **kwargs: None

if __name__ == "__main__":
    from sglang.cli.main import main

    main()
