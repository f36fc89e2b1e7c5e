"""The constants that are part of the definition of numerics version 1. Changing one changes results.

docs/numerics.md gives the order of operations. The polynomials are in `maths/coefficients.py`.
"""

VERSION = 1

#: A matrix product cuts its terms into chains of this many fused multiply-adds.
CHAIN = 256

#: The gradients of a convolution have shorter chains, to be as accurate as stock's two-level sums.
GRADIENT_CHAIN = 64
#: That of its weight is summed in parts of whole samples, with at least this many terms.
WEIGHT_PART = 2048

#: A sum cuts its terms into blocks of this length, and deals those of a block to this many accumulators.
SUM_BLOCK = 4096
SUM_ACCUMULATORS = 16

#: Softmax adds in fixed point, with this many bits in each bin and this many bins for 32 and 64-bit terms.
BIN_BITS = 23
BINS = {32: 2, 64: 4}
