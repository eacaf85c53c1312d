"""What the kernels are made of. Values are FP16, sums are FP32, and channels come last.

A convolution is a matrix product with a row for each output pixel, numbered through the whole
batch. A program takes BLOCK_M rows, and BLOCK_K input channels at a time.
"""

# mypy: ignore-errors
# The Triton language is not Python, and its annotations are instructions to the compiler.
# fmt: off

import triton
import triton.language as tl


@triton.jit
def pixels_at(tensor, pixel, channel):
    return tensor.data + pixel[:, None] * tensor.pitch + channel[None, :]


@triton.jit
def weights_at(layer, depth, output):
    return layer.weight + depth[:, None] + output[None, :] * layer.depth


@triton.jit
def within(index, size):
    # One comparison for both ends: as an unsigned number, a negative index is too large.
    return index.to(tl.uint32) < size


@triton.jit
def biased(total, layer, output):
    return total + tl.load(layer.bias + output)[None, :]


@triton.jit
def relu(values):
    # NaN must reach the outputs, or an overflow could pass for a result.
    return tl.maximum(values, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def activated(values, norm, channel, present):
    """Batch norm and ReLU, if there are any. A channel that is not present stays zero."""
    if norm is not None:
        scale = tl.load(norm.scale + channel, mask=present, other=0.0)
        shift = tl.load(norm.shift + channel, mask=present, other=0.0)
        values = relu(values.to(tl.float32) * scale[None, :] + shift[None, :])
    return values


@triton.jit
def source_pixel(source, target, pixel, STEP: tl.constexpr):
    """The pixel of the source that each pixel of the target is centred on."""
    if STEP != 1:
        row = pixel // target.width
        source_row = row // target.height * source.height + row % target.height * STEP
        pixel = source_row * source.width + pixel % target.width * STEP
    return pixel


@triton.jit
def convolve(
    total, source, norm, layer, target, pixel, live, output,
    SIZE: tl.constexpr, STRIDE: tl.constexpr, POOL: tl.constexpr, BLOCK_K: tl.constexpr,
):
    """Add the convolution at these pixels of the target, for these outputs, to the total."""
    centre = source_pixel(source, target, pixel, 2 if POOL else STRIDE)
    y = pixel // target.width % target.height * STRIDE
    x = pixel % target.width * STRIDE
    # One flat loop, since only an innermost loop is pipelined. Taps change fastest: they read
    # nearly the same memory.
    for index in range(tl.cdiv(source.channels, BLOCK_K) * SIZE * SIZE):
        tap = index % (SIZE * SIZE)
        down, across = tap // SIZE - SIZE // 2, tap % SIZE - SIZE // 2
        channel = index // (SIZE * SIZE) * BLOCK_K + tl.arange(0, BLOCK_K)
        present = channel < source.channels
        inside = live
        if SIZE > 1:
            inside &= within(y + down, source.height) & within(x + across, source.width)
        mask = inside[:, None] & present[None, :]
        pointers = pixels_at(source, centre, channel)
        pointers += (down * source.width + across) * source.pitch
        values = activated(tl.load(pointers, mask=mask, other=0.0), norm, channel, present)
        if POOL:
            values = values.to(tl.float32)
            for corner in tl.static_range(1, 4):
                offset = (corner // 2 * source.width + corner % 2) * source.pitch
                others = tl.load(pointers + offset, mask=mask, other=0.0)
                values += activated(others, norm, channel, present)
            values *= 0.25
        pointers = weights_at(layer, tap * source.channels + channel, output)
        weights = tl.load(pointers, mask=present[:, None], other=0.0)
        total = tl.dot(values.to(tl.float16), weights, total)
    return total
