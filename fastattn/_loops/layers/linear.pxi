# Linear layers. A cell is a block of rows by a strip, and a task is a run of cells.

cimport cython
from libc.stdint cimport int64_t, uint32_t

from fastattn._loops.core.arrays cimport Array, rows_from, view
from fastattn._loops.core.integers cimport ceil_div
from fastattn._loops.core.rows cimport Rows, rows_at
from fastattn._loops.core.tasks cimport level_slices, tasks_wanted
from fastattn._loops.layers.convolution cimport (
    WINDOWS_PER_BLOCK, ConvolutionJob, convolution_task, convolution_scratch,
)
from fastattn._loops.layers.packing cimport PackJob, pack_task
from fastattn._loops.layers.tiles cimport (
    ROWS_PER_TASK, Activation, Axis, Join, LinearOperands, LinearTiles, RowScale, kAdd, kAddFirst,
    kElu, kFastGelu, kGeluErf, kGeluTanh, kHardSigmoid, kHardSwish, kIdentity, kInt8Group,
    kLeakyRelu, kMultiply, kRelu, kRelu6, kSigmoid, kSilu, kTanh,
)


ACTIVATIONS = {
    "identity": kIdentity,
    "relu": kRelu,
    "relu6": kRelu6,
    "leakyrelu": kLeakyRelu,
    "elu": kElu,
    "gelu_tanh": kGeluTanh,
    "gelu_erf": kGeluErf,
    "fast_gelu": kFastGelu,
    "silu": kSilu,
    "sigmoid": kSigmoid,
    "tanh": kTanh,
    "hsigmoid": kHardSigmoid,
    "hswish": kHardSwish,
}
JOINS = {"add": kAdd, "add_first": kAddFirst, "multiply": kMultiply}

cdef enum:
    LINEAR_ROWS = 96  # rows of x that use a strip of weights each time it is read from memory
    FEWEST_ROWS = 6  # in a block that is cut smaller for the sake of idle threads
    CELL_ROWS = 4  # what starting a cell costs, in rows


cdef struct LinearJob:
    const LinearTiles* tiles
    LinearOperands operands
    Array unquantized
    int64_t rows
    int64_t row_blocks
    int64_t strips
    int64_t tasks


cdef void linear_task(const void* given, int64_t task, char* scratch) noexcept nogil:
    cdef const LinearJob* job = <const LinearJob*>given
    cdef int64_t blocks = job.row_blocks, cells = blocks * job.strips, cell, block, strip
    for cell in range(task * cells // job.tasks, (task + 1) * cells // job.tasks):
        if job.rows <= LINEAR_ROWS:  # x stays in cache, so neighbours share their weights
            strip, block = cell // blocks, cell % blocks
        else:
            block, strip = cell // job.strips, cell % job.strips
        job.tiles.strip(
            job.operands, strip, block * job.rows // blocks, (block + 1) * job.rows // blocks,
            scratch,
        )


cdef void quantize_task(const void* given, int64_t task, char* scratch) noexcept nogil:
    cdef const LinearJob* job = <const LinearJob*>given
    cdef int64_t begin = task * ROWS_PER_TASK, end = min(begin + ROWS_PER_TASK, job.rows)
    cdef const Array* x = &job.unquantized
    job.tiles.quantize(
        end - begin, x.dim, rows_from(x, begin), rows_at(job.operands.x, begin),
        <RowScale*>job.operands.row_scales + begin, scratch,
    )


cdef object quantize(LinearJob* job, Array x):
    """Point the job at x as integers, and return the memory that holds them."""
    cdef int64_t rows = job.rows, groups = ceil_div(x.dim, kInt8Group)
    cdef int64_t pitch = spread(groups * job.tiles.group_bytes)
    memory = temporary_bytes(rows * (pitch + sizeof(RowScale)))
    job.unquantized, job.operands.x = x, Rows(view(memory).data, pitch)
    job.operands.row_scales = <RowScale*>rows_at(job.operands.x, rows).data
    cdef int64_t scratch = groups * kInt8Group * sizeof(float)
    run(quantize_task, job, ceil_div(rows, ROWS_PER_TASK), 2.0 * rows * x.dim, scratch)
    return memory


@cython.final
cdef class PackedMatrix:
    """A (channels, depth) matrix in the layout of the target that was current when it was made.

    It is float32, or levels with a float32 scale for each channel: int16 in rows of whole words, or
    int8 in rows of whole groups. A gated matrix has two channels per output: all those that are
    activated, and then all those that multiply them. Otherwise the channels may form equal
    groups, each of which starts a strip.
    """

    cdef LinearJob job
    cdef int64_t groups
    cdef object packed, scales

    def __cinit__(self, matrix, bint gated, scales=None, int64_t groups=1):
        cdef LinearOperands* operands = &self.job.operands
        self.scales, self.groups = scales, groups
        self.job.tiles = &tiles_for(matrix.dtype).linear
        operands.channel_scales = <const float*>view(scales).data
        operands.gated, operands.columns = gated, len(matrix) // (1 + gated) // groups
        operands.depth = matrix.shape[1] * matrix.itemsize // 4  # in words
        self.job.strips = ceil_div(len(matrix) // groups, self.job.tiles.strip_width)
        cdef int64_t channels = groups * self.job.strips * self.job.tiles.strip_width
        self.packed = aligned_bytes(channels * operands.depth * 4)
        operands.weights = view(self.packed).data
        self.transfer(matrix, False)

    def unpack(self, out):
        self.transfer(out, True)

    cdef int transfer(self, matrix, bint unpacking) except -1:
        cdef PackJob job
        job.matrix, job.packed = view(matrix), <uint32_t*>self.job.operands.weights
        job.depth, job.width = self.job.operands.depth, self.job.tiles.strip_width
        job.halves, job.unpacking = 1 + self.job.operands.gated, unpacking
        job.columns, job.flipped_bits = self.job.operands.columns, self.job.tiles.flipped_bits
        return run(pack_task, &job, self.groups * self.job.strips, len(self.packed), 0)

    def apply(self, x, bias, Activation activation, residual, out, int64_t first):
        """out = activation(x matrix^T + bias) + residual. `out` may be `residual`, but not `x`.

        Unless gated, `out` may take only some columns, from a `first` that begins a strip.
        """
        cdef const float* biases = <const float*>view(bias).data
        self.multiply(view(x), biases, activation, view(residual), kAdd, view(out), first)

    def apply_at(
        self, size_t x, int64_t rows, int64_t depth, size_t bias, Activation activation,
        size_t residual, Join join, size_t out, int64_t columns, int64_t first
    ):
        """`apply`, on the addresses of contiguous float32 arrays. An absent one has address 0."""
        cdef Array x_view = Array(<char*>x, [rows, 1, 1], [4 * depth, 0, 0], depth, 4)
        cdef Array out_view = Array(<char*>out, [rows, 1, 1], [4 * columns, 0, 0], columns, 4)
        cdef Array residual_view = out_view
        residual_view.data = <char*>residual
        self.multiply(x_view, <const float*>bias, activation, residual_view, join, out_view, first)

    def convolve(
        self, x, axes, bint is_depthwise, gains, bias, Activation activation, residual, Join join,
        out
    ):
        """`x` is (images, [height,] width, channels), and `out` has a row for each window.

        Each of the two `axes` is (count, taps, step, dilation, padding), as in the tiles' Axis.
        """
        cdef ConvolutionJob job
        cdef Array image = view(x), out_view = view(out), residual_view = view(residual)
        cdef Axis* axis
        cdef int i
        job.tiles, job.floats = self.job.tiles, &tiles_for(x.dtype).rows
        job.rows, job.is_depthwise = len(out), is_depthwise
        if not job.rows:
            return
        job.operands, job.groups, job.strips = self.job.operands, self.groups, self.job.strips
        job.operands.out, job.operands.join = rows_from(&out_view, 0), join
        job.operands.residual, job.operands.activation = rows_from(&residual_view, 0), activation
        job.operands.gains = <const float*>view(gains).data
        job.operands.bias = <const float*>view(bias).data
        job.windows.x, job.windows.image_stride = image.data, image.strides[0]
        job.dim = job.windows.channels = 1 if is_depthwise else image.dim // self.groups
        for i in range(2):
            axis = &job.windows.axes[i]
            axis.count, axis.taps, axis.step, axis.dilation, axis.padding = axes[i]
            axis.size, axis.stride = image.shape[i + 1], image.strides[i + 1]
            job.dim *= axis.taps
        cdef int64_t units = ceil_div(job.dim, kInt8Group), width = job.tiles.strip_width
        job.pitch = job.float_pitch = spread(4 * (units + 1) * kInt8Group)
        if self.scales is not None:
            job.pitch = spread(units * job.tiles.group_bytes)

        # Each slice gathers its windows again, which costs about as much as a strip.
        job.blocks = ceil_div(job.rows, WINDOWS_PER_BLOCK)
        job.slices = level_slices(job.blocks * job.groups, 1, job.strips, 1.0 / job.strips)
        cdef double work = <double>job.rows * job.groups * job.strips * width
        run(
            convolution_task, &job, job.groups * job.blocks * job.slices,
            work * (1 + job.operands.depth / 16.0), convolution_scratch(&job),
        )

    cdef multiply(
        self, Array x_view, const float* bias, Activation activation, Array residual_view,
        Join join, Array out_view, int64_t first
    ):
        cdef LinearJob job = self.job
        job.operands.x, job.operands.out = rows_from(&x_view, 0), rows_from(&out_view, 0)
        job.operands.residual = rows_from(&residual_view, 0)
        job.operands.bias, job.operands.activation, job.operands.join = bias, activation, join
        job.rows = x_view.shape[0]
        if not job.rows:
            return
        cdef int64_t width = job.tiles.strip_width
        job.operands.weights += first * job.operands.depth * 4
        job.operands.bias += first if job.operands.bias else 0
        job.operands.columns = out_view.dim
        job.strips = ceil_div(out_view.dim * (1 + job.operands.gated), width)
        if job.operands.channel_scales:
            job.operands.channel_scales += first
            _words = quantize(&job, x_view)  # held to the end

        job.row_blocks = level_slices(
            job.strips, ceil_div(job.rows, LINEAR_ROWS), ceil_div(job.rows, FEWEST_ROWS),
            <double>CELL_ROWS / job.rows,
        )
        cdef double work = (job.rows + 12.0) * job.strips * width * job.operands.depth / 16
        job.tasks = min(tasks_wanted(work), job.row_blocks * job.strips)
        run(linear_task, &job, job.tasks, work, LINEAR_ROWS * width * 4)
