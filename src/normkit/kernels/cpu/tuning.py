"""Tuning constants, each with the measurement behind it (2-core AMD Zen 5, AVX-512; see docs/performance.md)."""

CACHE_LINE = 64

# Waking a second thread costs about as much as normalizing this many elements.
ELEMENTS_PER_WORKER = 16384

# Additions that a lane makes in float32 before its sum moves to float64.
SHORT_SUM = 32

# Planar tiles: enough channels to hide the pooling's fixed cost, few enough to stay in L2 between the two passes.
TILE_ELEMENTS = 16384

# Interleaved layout: rows handled per visit to a column, whose sums or coefficients stay in registers meanwhile.
SUM_ROWS = 32
MAP_ROWS = 8

# How many elements ahead planar kernels prefetch.
PREFETCH_AHEAD = 1024

# The share of idle lanes at which interleaved rows are folded together (17% faster at 24 channels), and of idle
# workers at which units are split.
TOLERATED_WASTE = 0.08

# Interleaved layout: positions sampled for a channel's pivot.
PIVOT_ROWS = 16

# Norms across channels: elements in a tile, which with its tables should fit in L2 several times over.
ACROSS_TILE_ELEMENTS = 8192

# ChannelNorm: positions in a tile. Each channel is a separate run in memory, and short runs defeat the prefetchers.
CHANNEL_NORM_POSITIONS = 256

# Bytes from which an output is worth the system call for huge pages. It must span a whole one.
HUGE_PAGES_FROM = 2**22
