"""The kernels. `launches.py` defines their arguments, and passes None for what a launch lacks.

`count` is the number of output pixels in the batch. Kernels are not specialised on it, so one
compilation serves every batch size.
"""

# mypy: ignore-errors
# fmt: off

import triton
import triton.language as tl

from covidnets.engines.fused_gpu.blocks import (
    activated,
    biased,
    convolve,
    pixels_at,
    relu,
    source_pixel,
    weights_at,
    within,
)


@triton.jit(do_not_specialize=["count"])
def stem(
    canvases, layer, border, cases, target, count, height, width, centre,
    STRIDE: tl.constexpr, PADDING: tl.constexpr, SIDE: tl.constexpr, TAPS: tl.constexpr,
    CASES: tl.constexpr, OUT: tl.constexpr, BLOCK_M: tl.constexpr,
):
    """Convolution, ReLU and max pooling, from uint8.

    A pooled pixel depends on one patch of SIDE x SIDE grey levels, which is read once, and each of
    the nine positions under the pool has its own weights for that patch. A patch can overhang the
    canvas in a few ways. `cases` says in which, and `border` what that adds at each position.
    """
    pixel = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    live = pixel < count
    image, place = pixel // (target.height * target.width), pixel % (target.height * target.width)
    top = (place // target.width * 2 - 1) * STRIDE - PADDING
    left = (place % target.width * 2 - 1) * STRIDE - PADDING
    tap, case, output = tl.arange(0, TAPS), tl.arange(0, CASES), tl.arange(0, OUT)
    # Transposed, so that a thread reads one pixel's patch and finds its corner only once.
    down, across = (tap // SIDE)[:, None], (tap % SIDE)[:, None]
    inside = within(top[None, :] + down, height) & within(left[None, :] + across, width)
    corner = canvases + ((image * height + top) * width + left)
    pointers = corner[None, :] + (down * width + across)
    grey = tl.load(pointers, mask=inside & live[None, :], other=centre)
    patch = tl.trans((grey.to(tl.int32) - centre).to(tl.float16))
    which = tl.trans((case[:, None] == tl.load(cases + place)[None, :]).to(tl.float16))

    largest = tl.full((BLOCK_M, OUT), float("-inf"), tl.float32)
    for index in range(9):
        total = tl.dot(patch, tl.load(weights_at(layer, index * TAPS + tap, output)))
        total = tl.dot(which, tl.load(weights_at(border, index * CASES + case, output)), total)
        largest = tl.maximum(largest, total)
    pooled = relu(biased(largest, layer, output))
    tl.store(pixels_at(target, pixel, output), pooled.to(tl.float16), mask=live[:, None])


@triton.jit(do_not_specialize=["count"])
def conv(
    source, norm, layer, shortcut, projection, target, count,
    SIZE: tl.constexpr, STRIDE: tl.constexpr, POOL: tl.constexpr, RELU: tl.constexpr,
    SHORTCUT_STRIDE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):
    """Batch norm and ReLU, 2x2 pooling, convolution, a plain or projected shortcut, and ReLU."""
    # Neighbouring programs share their pixels, which then come from the L2 cache.
    blocks = target.channels // BLOCK_N
    pixel = tl.program_id(0) // blocks * BLOCK_M + tl.arange(0, BLOCK_M)
    output = tl.program_id(0) % blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    live = pixel < count
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    total = convolve(
        total, source, norm, layer, target, pixel, live, output, SIZE, STRIDE, POOL, BLOCK_K
    )
    if projection is not None:
        total = convolve(
            total, shortcut, None, projection, target, pixel, live, output,
            1, SHORTCUT_STRIDE, False, BLOCK_K,
        )
    elif shortcut is not None:
        total += tl.load(pixels_at(shortcut, pixel, output), mask=live[:, None], other=0.0)
    total = biased(total, layer, output)
    if RELU:
        total = relu(total)
    tl.store(pixels_at(target, pixel, output), total.to(tl.float16), mask=live[:, None])


@triton.jit(do_not_specialize=["count"])
def bottleneck(
    source, layer, expansion, shortcut, projection, target, reduction, reduced, count,
    STRIDE: tl.constexpr, SHORTCUT_STRIDE: tl.constexpr,
    MIDDLE: tl.constexpr, SHORTCUT: tl.constexpr, OUT: tl.constexpr, REDUCED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
):
    """A bottleneck's 3x3, expansion, shortcut and ReLU, and the next bottleneck's reduction.

    The 3x3's result never leaves the chip. The expansion is made BLOCK_N channels at a time, and
    each block is added into the reduction on its way out.
    """
    pixel = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    live = pixel < count
    inner = tl.arange(0, MIDDLE)
    total = tl.zeros((BLOCK_M, MIDDLE), tl.float32)
    total = convolve(
        total, source, None, layer, target, pixel, live, inner, 3, STRIDE, False, BLOCK_K
    )
    middle = relu(biased(total, layer, inner)).to(tl.float16)

    if projection is not None:
        skipped = tl.arange(0, SHORTCUT)
        origin = source_pixel(shortcut, target, pixel, SHORTCUT_STRIDE)
        bypass = tl.load(pixels_at(shortcut, origin, skipped), mask=live[:, None], other=0.0)
    if reduction is not None:
        narrow = tl.arange(0, REDUCED)
        following = tl.zeros((BLOCK_M, REDUCED), tl.float32)
    # Naming the stages prefetches the shortcut too. OUT is a constant because, if this loop might
    # not run, ptxas waits for each of Hopper's asynchronous products in turn.
    for first in tl.range(0, OUT, BLOCK_N, num_stages=STAGES):
        output = first + tl.arange(0, BLOCK_N)
        wide = tl.dot(middle, tl.load(weights_at(expansion, inner, output)))
        if projection is not None:
            wide = tl.dot(bypass, tl.load(weights_at(projection, skipped, output)), wide)
        wide = biased(wide, expansion, output)
        if projection is None:
            wide += tl.load(pixels_at(shortcut, pixel, output), mask=live[:, None], other=0.0)
        result = relu(wide).to(tl.float16)
        if reduction is not None:
            following = tl.dot(result, tl.load(weights_at(reduction, output, narrow)), following)
        tl.store(pixels_at(target, pixel, output), result, mask=live[:, None])
    if reduction is not None:
        following = relu(biased(following, reduction, narrow))
        tl.store(pixels_at(reduced, pixel, narrow), following.to(tl.float16), mask=live[:, None])


@triton.jit(do_not_specialize=["count"])
def dense(
    source, layer, target, earlier, norm, reduction, reduced, count,
    GROWTH: tl.constexpr, REDUCED: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
):
    """A dense layer's 3x3 into the block's buffer, and the next layer's batch norm, ReLU and 1x1.

    With so few outputs, a 3x3 is limited by reading its input nine times. This reads it three
    times: each column of the window has its own sum, and those are shifted sideways at the end.
    So a program's first and last pixels are there only for their neighbours.
    """
    place = tl.arange(0, BLOCK_M)
    pixel = tl.program_id(0) * (BLOCK_M - 2) + place - 1
    exists = within(pixel, count)
    live = exists & (place > 0) & (place < BLOCK_M - 1)
    y, x = pixel // source.width % source.height, pixel % source.width
    new = tl.arange(0, GROWTH)
    left = tl.zeros((BLOCK_M, GROWTH), tl.float32)
    total = tl.zeros((BLOCK_M, GROWTH), tl.float32)
    right = tl.zeros((BLOCK_M, GROWTH), tl.float32)
    for index in range(source.channels // BLOCK_K * 3):
        down = index % 3 - 1
        channel = index // 3 * BLOCK_K + tl.arange(0, BLOCK_K)
        inside = exists & within(y + down, source.height)
        pointers = pixels_at(source, pixel, channel) + down * source.width * source.pitch
        values = tl.load(pointers, mask=inside[:, None], other=0.0)
        taps = weights_at(layer, index % 3 * 3 * source.channels + channel, new)
        left = tl.dot(values, tl.load(taps), left)
        total = tl.dot(values, tl.load(taps + source.channels), total)
        right = tl.dot(values, tl.load(taps + 2 * source.channels), right)
    before = tl.broadcast_to(tl.maximum(place - 1, 0)[:, None], (BLOCK_M, GROWTH))
    after = tl.broadcast_to(tl.minimum(place + 1, BLOCK_M - 1)[:, None], (BLOCK_M, GROWTH))
    total += tl.where((x > 0)[:, None], tl.gather(left, before, 0), 0.0)
    total += tl.where((x < source.width - 1)[:, None], tl.gather(right, after, 0), 0.0)
    grown = biased(total, layer, new).to(tl.float16)
    tl.store(pixels_at(target, pixel, new), grown, mask=live[:, None])

    if reduction is not None:
        narrow = tl.arange(0, REDUCED)
        following = tl.zeros((BLOCK_M, REDUCED), tl.float32)
        following = convolve(
            following, earlier, norm, reduction, reduced, pixel, live, narrow, 1, 1, False, BLOCK_K
        )
        newest = earlier.channels + new
        ready = activated(grown, norm, newest, new < GROWTH).to(tl.float16)
        following = tl.dot(ready, tl.load(weights_at(reduction, newest, narrow)), following)
        following = relu(biased(following, reduction, narrow))
        tl.store(pixels_at(reduced, pixel, narrow), following.to(tl.float16), mask=live[:, None])


@triton.jit
def head(
    source, norm, layer, logits, features, maps, opacity, classes,
    CLASSES: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
):
    """A slice's first program makes its maps and logits. The others pool BLOCK_K features each.

    Nothing is summed across programs, so a result is the same on every run.
    """
    image, part = tl.program_id(0), tl.program_id(1)
    area = source.height * source.width
    if part == 0:
        label = tl.arange(0, CLASSES)
        scores = tl.zeros((CLASSES,), tl.float32)
        for first in range(0, area, BLOCK_M):
            place = first + tl.arange(0, BLOCK_M)
            live = place < area
            total = tl.zeros((BLOCK_M, CLASSES), tl.float32)
            total = convolve(
                total, source, norm, layer, source, image * area + place, live, label,
                1, 1, False, BLOCK_K,
            )
            total = biased(total, layer, label)
            pointers = maps + (image * classes + label[None, :]) * area + place[:, None]
            tl.store(pointers, total, mask=live[:, None] & (label < classes)[None, :])
            if opacity is not None:
                opaque = tl.sum(tl.where((label == classes)[None, :], total, 0.0), 1)
                tl.store(opacity + image * area + place, opaque, mask=live)
            scores += tl.sum(tl.where(live[:, None], total, 0.0), 0)
        tl.store(logits + image * classes + label, scores / area, mask=label < classes)
    else:
        channel = (part - 1) * BLOCK_K + tl.arange(0, BLOCK_K)
        sums = tl.zeros((BLOCK_K,), tl.float32)
        for start in range(0, area, BLOCK_M):
            spot = start + tl.arange(0, BLOCK_M)
            real = (spot < area)[:, None]
            values = tl.load(pixels_at(source, image * area + spot, channel), mask=real, other=0.0)
            ready = activated(values, norm, channel, channel < source.channels).to(tl.float32)
            sums += tl.sum(tl.where(real, ready, 0.0), 0)
        tl.store(features + image * source.channels + channel, sums / area)
