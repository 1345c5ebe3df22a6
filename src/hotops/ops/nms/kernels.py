"""Suppression's device code. `rivals` is [count, words]: for each box, a bit for each better one that it overlaps."""

import triton
import triton.language as tl

from hotops.runtime.jit import Pointer, kernel


@kernel
def find_rivals(
    boxes: Pointer, rivals: Pointer, threshold: float, count: int, ROWS: tl.constexpr, WORD: tl.constexpr
) -> None:
    """A program makes one word for some rows. Nobody reads those beyond the diagonal."""
    first_row, word = tl.program_id(0) * ROWS, tl.program_id(1)
    if word * WORD < first_row + ROWS:
        row, bit = first_row + tl.arange(0, ROWS), tl.arange(0, WORD)[None, :]
        better = word * WORD + bit
        a, b = _box(boxes, better, count), _box(boxes, row[:, None], count)
        width = tl.maximum(tl.minimum(a[2], b[2]) - tl.maximum(a[0], b[0]), 0.0)
        height = tl.maximum(tl.minimum(a[3], b[3]) - tl.maximum(a[1], b[1]), 0.0)
        shared = width * height
        overlaps = (tl.div_rn(shared, a[4] + b[4] - shared) > threshold) & (better < row[:, None])
        tl.store(rivals + row * tl.cdiv(count, WORD) + word, tl.sum(overlaps.to(tl.int32) << bit, 1), row < count)


@kernel
def keep_unrivalled(rivals: Pointer, keep: Pointer, count: int, WORDS: tl.constexpr, WORD: tl.constexpr) -> None:
    """One program settles a word of boxes at a time: first against the kept ones before them, then among themselves."""
    words, word, bit = tl.cdiv(count, WORD), tl.arange(0, WORDS)[None, :], tl.arange(0, WORD)
    kept = tl.zeros((1, WORDS), tl.int32)
    for own in range(words):
        row = own * WORD + bit
        line, exists = rivals + row * words, row < count
        earlier = tl.load(line[:, None] + word, exists[:, None] & (word < own), other=0)
        beside = tl.load(line + own, exists, other=0)
        is_free = tl.max(((earlier & kept) != 0).to(tl.int32), 1) == 0
        # A box depends on better ones alone, so each round settles at least one more. It seldom takes more than three.
        guess = 0
        found = tl.sum(is_free.to(tl.int32) << bit)
        while found != guess:
            guess = found
            found = tl.sum((is_free & (beside & guess == 0)).to(tl.int32) << bit)
        kept = tl.where(word == own, found, kept)
        tl.store(keep + row, found >> bit & 1, exists)


@triton.jit
def _box(boxes: Pointer, index: tl.tensor, count: int) -> tl.tuple:
    """Its edges and its area."""
    at = boxes + 4 * tl.minimum(index, count - 1)
    left, top, right, bottom = tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)
    return left, top, right, bottom, (right - left) * (bottom - top)
