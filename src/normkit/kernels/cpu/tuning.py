"""Tuning constants, each with the measurement behind it (2-core AMD Zen 5, AVX-512; see docs/performance.md)."""

CACHE_LINE = 64

# Waking a second thread costs about as much as normalizing this many elements.
ELEMENTS_PER_WORKER = 16384

# Elements summed in float32 before the sum moves to float64: 32 additions in each lane of two accumulators.
RUN = 1024

# Rows of weight gradients summed in float32 before they move to float64.
ROWS_PER_FLUSH = 32

# Planar tiles: enough channels to hide the pooling's fixed cost, few enough to stay in L2 between the two passes.
TILE_ELEMENTS = 16384

# Interleaved layout: rows handled per visit to a column, whose sums or coefficients stay in registers meanwhile.
SUM_ROWS = 32
MAP_ROWS = 8

# How many elements ahead planar kernels prefetch.
PREFETCH_AHEAD = 512

# Interleaved rows narrower than this are folded together until they fill whole vectors.
FOLD_BELOW = 128

# Units are split over workers once the busiest worker would get this much more than its share.
TOLERATED_IMBALANCE = 0.1

# Interleaved layout: positions sampled for a channel's pivot.
PIVOT_ROWS = 16

# Norms across channels: elements in a tile, which with its tables should fit in L2 several times over.
ACROSS_TILE_ELEMENTS = 8192

# ChannelNorm: positions in a tile. Each channel is a separate run in memory, and short runs defeat the prefetchers.
CHANNEL_NORM_POSITIONS = 256
