"""Tuning constants. Figures are from two cores of AMD Zen 3 (AVX2) or Zen 5 (AVX-512).

A constant without a figure was not measured.
"""

# The time for a tail, in whole vectors. Counting it made three channels four times as fast in bfloat16 on AVX2.
MASKED_TAIL_COST, PIECEWISE_TAIL_COST = 1, 3

# The least work that is worth waking another thread for.
ELEMENTS_PER_WORKER = 16384

# Additions that a lane makes in float32 before its sum moves to float64.
SHORT_SUM = 32

# Planar tiles: enough channels to hide the pooling's fixed cost, few enough to stay in L2 between the two passes.
# Four times as many made no difference.
TILE_ELEMENTS = 16384

# The largest planar tile that is fetched into L2 while the one before it is written. That saved 5 to 8%.
PREFETCHED_TILE_ELEMENTS = 65536

# Batch Norm on larger tiles: the longest plane for which the next sample's is fetched. That saved 10 to 20%.
SHORT_PLANE_ELEMENTS = 8192

# Batch Norm on small planes: from this many samples, one channel lies on more pages than the processor keeps track of.
# The work is then split by samples alone. That took a quarter off 1280 samples of 7×7, and nothing off 512.
MANY_SHORT_RUNS, PART_SAMPLES = 1024, 32

# Segments: with fewer for each worker, all workers share each large one, since their sizes may differ.
FEW_SEGMENTS = 4

# Channels-last: rows handled per visit to a column, whose sums or coefficients stay in registers meanwhile.
# Half as many was 3% and 5% slower; twice the MAP_ROWS, 2% slower.
SUM_ROWS = 32
MAP_ROWS = 8

# How many elements ahead the planar and rowwise kernels prefetch. Without prefetching they were 13% slower.
PREFETCH_AHEAD = 512

# The share of idle lanes at which channels-last rows are folded together (up to 17% faster at 24 channels), and of idle
# workers at which units are split.
TOLERATED_WASTE = 0.08

# Rowwise: narrow rows go through each pass in blocks, so that one row's square root overlaps the next one's sums.
# At 96 bfloat16 values a row, blocks of 16 rows were a third faster than blocks of 4. At 384 values, blocks took a
# fifth off forward. At 512 they cost float32 more than they saved.
NARROW_ROW = 448
BLOCK_ELEMENTS = 2048
MOST_BLOCK_ROWS = 16  # divides SHORT_SUM

# Rowwise: with fewer rows for each worker, a pass by columns is cheaper than the workers' tables of sums.
# It saves a third or more at 4 rows a worker, and is level at about 30.
FEW_ROWS = 24

# Channels-last: positions sampled for a channel's pivot.
PIVOT_ROWS = 16

# Norms across channels: elements in a tile, which with its tables should fit in L2 several times over.
ACROSS_TILE_ELEMENTS = 8192

# ChannelNorm: positions in a tile. Each channel is a separate run in memory, and short runs defeat the prefetchers.
CHANNEL_NORM_POSITIONS = 256

# Bytes from which an output is worth the system call for huge pages. It must span a whole one.
# They took about a tenth off a training step of densenet121.
HUGE_PAGES_FROM = 2**22

# The share of the last cache from which a call's results are written past it. That took 10 to 20% off calls of 25 to
# 100 MB, with a cache of 32 MiB. At 6 MB it would nearly double the time.
STREAMING_SHARE = 0.75
