"""The sizes of `cta_per_row`, which are here so that planning need not import Gluon."""

import triton.language as tl

CTA_MAX_K = tl.constexpr(16)
CTA_LEVELS = tl.constexpr(4)
"""How often a CTA can split its groups in four."""
CTA_MAX_COLUMNS = 4 * CTA_MAX_K.value * 4**CTA_LEVELS.value
CTA_WARPS = 8
