"""XXH3-64 in Triton, in two stages.

The hash adds up each block of 1,024 bytes by itself, and scrambles its state between blocks. So `sum_blocks` reads a
tensor in parallel, and `finish` later follows the chains of many tensors side by side. Between the two, a tensor has a
*slot* of 32 words: its last bytes, then its size, then the address of its sums. `finish` leaves the hash in the first
word. The hash treats up to 240 bytes in other ways, so such a tensor lies in its slot whole, and the host hashes it.

Addresses are passed as numbers, so that each kernel has one compiled form whatever the dtype.
"""

from __future__ import annotations

import struct

import triton
import triton.language as tl
from triton.language import constexpr, tensor

SLOT_WORDS, MOST_COPIED_BYTES, BLOCK_BYTES, SUM_WORDS = 32, 240, 1024, 8
BLOCKS_IN_PROGRAM = 16

_SECRET = bytes.fromhex(
    "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671fcb79e64eccc0e578825ad07dccff7221"
    "b8084674f743248ee03590e6813a264c3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
    "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364eac5ac8334d3ebc3c581a0fffa1363eb"
    "170ddd51b7f0da49d316552629d4689e2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
)
_FIRST_STATE = (
    0xC2B2AE3D, 0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9,
    0x85EBCA77C2B2AE63, 0x85EBCA77, 0x27D4EB2F165667C5, 0x9E3779B1,
)  # fmt: skip
#: By word: the secret, whose words from 16 on scramble; at 24 the last stripe's keys; 32, the merge's; 40, the state.
KEYS = struct.unpack("<48q", _SECRET + _SECRET[121:185] + _SECRET[11:75] + struct.pack("<8Q", *_FIRST_STATE))


@triton.jit
def _words(address: tensor) -> tensor:
    return tl.cast(tl.cast(address, tl.int64), tl.pointer_type(tl.uint64))


@triton.jit
def _bytes(address: tensor) -> tensor:
    return tl.cast(tl.cast(address, tl.int64), tl.pointer_type(tl.uint8))


@triton.jit
def _halves_multiplied(x: tensor) -> tensor:
    return (x & 0xFFFFFFFF) * (x >> 32)


@triton.jit
def _next_state(state: tensor, sums: tensor, keys: tensor) -> tensor:
    state += sums
    return (state ^ (state >> 47) ^ keys) * 0x9E3779B1


@triton.jit(do_not_specialize=["data", "size", "sums", "slot", "keys"])
def sum_blocks(
    data: tl.int64, size: tl.int64, sums: tl.int64, slot: tl.int64, keys: tl.int64, BLOCKS: constexpr
) -> None:
    """The data start at a multiple of 8. The stripe of 64 bytes that holds the last byte is left to `finish`."""
    if tl.program_id(0) == 0:
        count, byte = tl.where(size <= 240, size, 64), tl.arange(0, 256)
        tl.store(_bytes(slot) + byte, tl.load(_bytes(data) + (size - count) + byte, byte < count, 0), byte < count)
        tl.store(_words(slot) + 30, tl.cast(size, tl.uint64))
        tl.store(_words(slot) + 31, tl.cast(sums, tl.uint64))
    if size > 240:
        block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
        stripe, word = tl.arange(0, 16)[None, :, None], tl.arange(0, 8)[None, None, :]
        place = block[:, None, None] * 16 + stripe
        inside = (place < (size - 1) // 64) & (word >= 0)
        x = tl.load(_words(data) + place * 8 + word, inside, 0)
        products = tl.where(inside, _halves_multiplied(x ^ tl.load(_words(keys) + stripe + word)), 0)
        even, odd = tl.split(tl.reshape(tl.sum(x, 1), (BLOCKS, 4, 2)))
        total = tl.sum(products, 1) + tl.reshape(tl.join(odd, even), (BLOCKS, 8))
        out = _words(sums) + block[:, None] * 8 + tl.arange(0, 8)[None, :]
        tl.store(out, total, block[:, None] <= (size - 1) // 1024)


@triton.jit(do_not_specialize=["slots", "keys"])
def finish(slots: tl.int64, keys: tl.int64) -> None:
    slot, word = _words(slots) + tl.program_id(0) * 32, tl.arange(0, 8)
    size = tl.load(slot + 30).to(tl.int64)
    if size > 240:
        key, sums, blocks = _words(keys) + word, _words(tl.load(slot + 31)) + word, (size - 1) // 1024
        state, scrambling = tl.load(key + 40), tl.load(key + 16)
        for first in range(0, blocks // 32 * 32, 32):  # Unrolled, so that the loads need not wait for the chain.
            for block in tl.static_range(32):
                state = _next_state(state, tl.load(sums + (first + block) * 8), scrambling)
        for rest in range(blocks // 32 * 32, blocks):
            state = _next_state(state, tl.load(sums + rest * 8), scrambling)
        state += tl.load(sums + blocks * 8) + tl.load(slot + (word ^ 1))
        state += _halves_multiplied(tl.load(slot + word) ^ tl.load(key + 24))
        even, odd = tl.split(tl.reshape(state ^ tl.load(key + 32), (4, 2)))
        merged = tl.sum((even * odd) ^ tl.umulhi(even, odd), 0) + size.to(tl.uint64) * 0x9E3779B185EBCA87
        merged = (merged ^ (merged >> 37)) * 0x165667919E3779F9
        tl.debug_barrier()
        tl.store(slot, merged ^ (merged >> 32))
