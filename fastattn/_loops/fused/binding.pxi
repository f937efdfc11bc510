# Filling a Problem from Python's operands and options.

import numpy

cimport cython
from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport int64_t, uint64_t

from fastattn._loops.fused.keys cimport key_storage_of
from fastattn._loops.fused.operands cimport Entry, Operand
from fastattn._loops.fused.problem cimport Problem
from fastattn._loops.fused.tiles cimport MaskSpan, RelativeTable, Scoring, kMostParameters
from fastattn._loops.fused.visibility cimport (
    MASK_ROWS_PER_TASK, MaskSpanJob, Visibility, keys_of_queries, mask_span_task,
    place_queries,
)
from fastattn._loops.core.arrays cimport Array, storage_of, view
from fastattn._loops.core.integers cimport ceil_div
from fastattn._loops.core.rows cimport kAlignment
from fastattn._loops.target cimport Tiles


cdef uint64_t SEED_STEP = 0xD1B54A32D192ED03  # any large odd number: sets nearby seeds far apart


cdef Operand view_operand(array, tuple batch, list owners) except *:
    """View `array`, or None, broadcast over `batch`. `owners` gets what must be kept alive."""
    cdef Py_buffer buffer
    cdef Operand result = Operand(NULL, [1, 1, 1], [0, 0, 0], 0, 0, NULL)
    cdef int axis, leading = len(batch)
    if array is None:
        return result
    owners.append(array)
    PyObject_GetBuffer(array, &buffer, PyBUF_STRIDES)
    result.data, result.itemsize = <char*>buffer.buf, buffer.itemsize
    result.dim = buffer.shape[leading + 2]
    for axis in range(max(leading - 1, 0), leading + 2):
        result.shape[axis + 1 - leading] = buffer.shape[axis]
        result.strides[axis + 1 - leading] = buffer.strides[axis] if buffer.shape[axis] > 1 else 0
    PyBuffer_Release(&buffer)
    if leading > 1:
        strides = numpy.broadcast_to(array, batch + array.shape[leading:]).strides
        starts = numpy.zeros((), numpy.int64)
        for size, stride in zip(batch, strides):
            starts = starts[..., None] + numpy.arange(size) * stride
        owners.append(starts)
        result.starts, result.shape[0] = <const int64_t*>view(starts.ravel()).data, starts.size
    return result


cdef RelativeTable relative_table(const Operand* table) noexcept:
    return RelativeTable(table.shape[2] // 2, table.strides[2])


@cython.final
cdef class AttentionProblem:
    """One call's operands. Call set_scoring and then set_visibility before running any pass."""

    cdef Problem problem
    cdef list owners
    cdef tuple batch  # the leading axes
    cdef uint64_t seed

    def __cinit__(self, compute_type, q, k, v):
        cdef Problem* p = &self.problem
        cdef const Tiles* tiles = tiles_for(compute_type)
        self.owners, self.batch = [], q.shape[:q.ndim - 3]
        p.tiles, p.itemsize, p.q = &tiles.attention, tiles.itemsize, self.operand(q)
        p.source.tiles, p.source.itemsize = p.tiles, p.itemsize
        cdef tuple key_batch = self.batch if k.ndim == q.ndim else (len(k),)  # or pages
        p.source.k.array = view_operand(k, key_batch, self.owners)
        p.source.v.array = view_operand(v, key_batch, self.owners)
        p.source.k.storage = p.options.key_storage = key_storage_of(k)
        p.source.v.storage = p.options.value_storage = storage_of(v)
        p.key_heads = p.source.k.array.shape[1]
        p.group = p.q.shape[1] // p.key_heads if p.key_heads else 0
        p.options.group = p.group
        p.options.dim, p.options.value_dim = p.q.dim, p.source.v.array.dim
        p.options.query_storage, p.options.headroom = storage_of(q), 1

    cdef void* allocate(self, int64_t size) except NULL:
        self.owners.append(PyBytes_FromStringAndSize(NULL, size + kAlignment))
        return PyBytes_AS_STRING(self.owners[len(self.owners) - 1])

    cdef Operand operand(self, array) except *:
        return view_operand(array, self.batch, self.owners)

    def permit_rounding(self, integer_type):
        cdef const Tiles* tiles = tiles_for(integer_type)
        if <void*>tiles.attention.panel.attend:  # a target may round only linear layers
            self.problem.integer_tiles = &tiles.attention.panel

    def set_scoring(
        self, double query_scale, tuple parameters, bias, tables, slopes, sinks, double dropout,
        uint64_t seed,
    ):
        """`slopes` is (entries or 1, heads, 1, 1), and `sinks` (heads, 1, 1)."""
        cdef Scoring* scoring = &self.problem.options.scoring
        self.problem.bias, self.seed = self.operand(bias), seed
        scoring.query_scale, scoring.dropout = query_scale, dropout
        assert len(parameters) <= kMostParameters
        for i in range(len(parameters)):
            scoring.parameters[i] = parameters[i]
        scoring.bias_storage, scoring.bias_per_key = storage_of(bias), self.problem.bias.dim > 1
        self.problem.tables = self.operand(tables)
        scoring.table_storage, scoring.radius = storage_of(tables), self.problem.tables.dim // 2
        self.problem.slopes = view_operand(slopes, (1,), self.owners)
        self.problem.sinks = view_operand(sinks, (), self.owners)

    def set_relative_tables(self, keys, queries):
        """Each is None, or (heads or 1, 2R + 1, dim) in the compute type."""
        cdef Problem* p = &self.problem
        p.relative_keys = view_operand(keys, (), self.owners)
        p.relative_queries = view_operand(queries, (), self.owners)
        p.options.scoring.relative_keys = relative_table(&p.relative_keys)
        p.options.scoring.relative_queries = relative_table(&p.relative_queries)

    def set_visibility(self, Split queries, Split keys, offsets, left, right, chunk, mask):
        """Make the entries. A ragged batch gives both splits; a dense one may give `keys` alone.

        `offsets` is the position of the first query: one, one per entry, or None to align the last
        query with the last key.
        """
        cdef Problem* p = &self.problem
        cdef Array given = view(offsets)
        cdef int64_t i, offset, last_axis = self.batch[len(self.batch) - 1] if self.batch else 1
        cdef Entry* entry
        p.count = p.q.shape[0] if queries is None else queries.count
        p.entries = <Entry*>self.allocate(p.count * sizeof(Entry))
        p.first_tasks = <int64_t*>self.allocate(p.count * sizeof(int64_t))
        for i in range(p.count):
            entry = &p.entries[i]
            entry.number, entry.index, entry.query_start, entry.key_start = i, i, 0, 0
            entry.pages = NULL
            entry.queries = p.q.shape[2] if queries is None else queries.length(i)
            entry.keys = p.source.k.array.shape[2] if keys is None else keys.length(i)
            entry.stored_keys = p.source.k.array.shape[2]
            if queries is not None:
                entry.index, entry.stored_keys = 0, entry.keys
                entry.query_start, entry.key_start = queries.offsets[i], keys.offsets[i]
            entry.identity = (
                (self.seed * SEED_STEP + entry.index // last_axis) * SEED_STEP
                + <uint64_t>(entry.index % last_axis) * p.q.shape[1] * p.q.shape[2]
            )
            offset = entry.keys - entry.queries
            if given.data:
                offset = (<const int64_t*>given.data)[min(i, given.dim - 1)]
            place_queries(entry, offset, left, right, chunk)
        if mask is not None:
            self.set_mask(mask)

    def set_pages(self, table, places):
        """Find the keys in pages, and check those that are seen. This comes after the visibility.

        `table` is a private vector of page numbers. A row of `places` says where in it an entry's
        pages start, and how many have been dropped before them.
        """
        cdef Problem* p = &self.problem
        cdef const int64_t* pages = <const int64_t*>view(table).data
        cdef const int64_t* place = <const int64_t*>view(places).data
        cdef int64_t count = p.source.k.array.shape[0], size = p.source.k.array.shape[2]
        cdef int64_t i, page, begin, end
        cdef Entry* entry
        self.owners.append(table)
        for i in range(p.count):
            entry = &p.entries[i]
            entry.pages, entry.first_page = pages + place[2 * i], place[2 * i + 1]
            entry.key_start = 0
            begin, end = keys_of_queries(entry, 0, entry.queries - 1)
            if not entry.queries or begin >= end:
                continue
            if begin // size < entry.first_page:
                raise ValueError(
                    f"q has queries for ids[{i}] that see key {begin}, but the window has freed "
                    f"the keys before {entry.first_page * size}"
                )
            begin, end = begin // size - entry.first_page, ceil_div(end, size) - entry.first_page
            for page in range(begin, end):
                if not 0 <= entry.pages[page] < count:
                    raise ValueError(
                        f"page_table[{i}, {page}] must be one of the {count} pages, "
                        f"got {entry.pages[page]}"
                    )

    cdef set_mask(self, mask):
        cdef Visibility* visibility = &self.problem.visibility
        cdef MaskSpanJob job
        rows = mask.shape[:mask.ndim - 1]
        spans = numpy.empty((*rows, sizeof(MaskSpan)), "B")
        visibility.mask, visibility.spans = self.operand(mask), self.operand(spans)
        job.tiles = self.problem.tiles
        job.mask = view_operand(mask, rows[:mask.ndim - 3], self.owners)
        job.spans, job.rows = <MaskSpan*>visibility.spans.data, spans.size // sizeof(MaskSpan)
        cdef double work = job.rows * (32 + job.mask.dim / 8.0)
        run(mask_span_task, &job, ceil_div(job.rows, MASK_ROWS_PER_TASK), work, 0)
