"""Tuning constants. They follow from the hardware's limits and the compiled code; none has been timed on a GPU."""

# Elements that one program holds at a time. With 8 warps, each thread makes one 16-byte load of 16-bit values.
TILE = 2048
ELEMENTS_PER_WARP = 256
MOST_WARPS = 16

# The longest row that stays on chip. At twice this, the backward kernel spills registers on sm_90.
LONGEST_ROW_BYTES = 16384

# Channels-last tiles: channels side by side. 64 two-byte values fill a 128-byte memory transaction.
TILE_CHANNELS = 64

# Reductions run on a fixed grid of about this many programs for each multiprocessor.
ROWWISE_PROGRAMS = 2
CHANNELWISE_PROGRAMS = 8

# Tiles that one program sums in float32, which keeps the error from growing with length.
MOST_STEPS = 256

# Entries of the small float64 tables that one program holds at a time.
TABLE_TILE = 256
