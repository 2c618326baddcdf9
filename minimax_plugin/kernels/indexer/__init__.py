"""The indexer's two kernels: a scorer gives each visible block a score, and a top-k picks the block ids.

Start at `launch.py`. A *row* is one head of one token, and has a row of scores in the scratch memory.
"""
