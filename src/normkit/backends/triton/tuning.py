"""Tuning constants. They follow from the hardware's limits and the compiled code; none has been timed on a GPU."""

VECTOR_BYTES = 16  # the widest load of one thread
WARP = 32  # threads

# The loads that each thread has in flight, and the warps that fit on a multiprocessor at this many registers a thread.
# Together they make 32 KiB, which covers the latency of an H100's memory. Loops run on a grid of that many warps.
# Told no limit, the assembler sometimes spills a few registers to stay under a lower one of its own.
LOADS = 4
RESIDENT_WARPS = 16
REGISTERS = 128

# Of one program, but for those that hold whole rows.
WARPS = 4
THREADS = WARPS * WARP

# The lanes that share a short run of vectors, and the most vectors that count as short where runs are many.
FEW_LANES = 2
SHORT_RUN = 64

# Channels-last tiles: the bytes of one position that neighbouring threads read, which is one memory transaction.
TRANSACTION_BYTES = 128

# The longest row that stays on chip, and the strips in which a longer one is taken.
LONGEST_ROW_BYTES = 16384
TILE = 2048

# The most elements that a thread of the rowwise backward holds without spilling on sm_90.
BACKWARD_ELEMENTS = 16

# The positions that planar ChannelNorm takes side by side, as far as a tile of this many elements holds them.
PLANAR_ROWS = 16
PLANAR_TILE = 4096

# Steps that one program sums in float32, which keeps the error from growing with length.
MOST_STEPS = 256

# Entries of the small tables that one program holds at a time, and the smaller shares of them that one cell may get.
TABLE_TILE = 256
TABLE_ENTRIES = 2, 32
TABLE_ALIGNMENT = 128

# Beyond this, offsets have 64 bits. It leaves room for the lanes that run past the end of a tensor.
LARGEST_NARROW_OFFSET = 2**30
