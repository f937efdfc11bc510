# How a task of fused attention lays out its rows.
#
# The rows of a key head are its queries in order, each with every head of its group, so that a
# group reads its keys once and neighbouring rows see nearly the same keys.

cdef enum:
    BUNDLE_ROWS = 128  # that meet a block of keys while it is in cache
    MOST_PANELS = BUNDLE_ROWS // 4  # at the narrowest panel of any target
    NARROW_PANEL = 16


# Consecutive rows of one key head, in panels.
cdef struct Bundle:
    Query rows[BUNDLE_ROWS]
    Panel panels[MOST_PANELS]
    int64_t count  # of panels
    int64_t first  # the keys that some row may see
    int64_t last


cdef inline (int64_t, int64_t) keys_of_rows(
    const Problem* p, const Entry* entry, int64_t first_row, int64_t rows
) noexcept nogil:
    """The first key that some of these rows reach, and the one after the last."""
    return (
        max(first_row // p.group + entry.reach_first, 0),
        min((first_row + rows - 1) // p.group + entry.reach_last, entry.keys),
    )


cdef void describe_rows(
    const Problem* p, const Entry* entry, int64_t key_head, int64_t first, int64_t count,
    Query* rows,
) noexcept nogil:
    cdef int64_t group = p.group, index = entry.index, lead, i, head, query, position
    cdef int64_t reach_first = entry.reach_first, reach_last = entry.reach_last, keys = entry.keys
    cdef int64_t q_stride = p.q.strides[2], output_stride = p.output.strides[2]
    cdef int64_t lse_stride = p.lse.strides[2], bias_stride = p.bias.strides[2]
    cdef const MaskSpan* span
    cdef Query row
    for lead in range(min(group, count)):  # each head's rows, one query after another
        query, head = (first + lead) // group, key_head * group + (first + lead) % group
        position = entry.query_start + query
        row.q = row_of(&p.q, index, head, position)
        row.output = row_of(&p.output, index, head, position)
        row.lse = row_of(&p.lse, index, head, position)
        row.bias = row_of(&p.bias, index, head, query)
        row.identity = entry.identity + <uint64_t>head * p.q.shape[2] + position
        row.grad = row.q_grad = NULL
        i = lead
        while i < count:
            row.first, row.last = max(query + reach_first, 0), min(query + reach_last, keys)
            row.mask = NULL
            if p.spans.data:
                span = <const MaskSpan*>row_of(&p.spans, index, head, query)
                row.first, row.last = max(row.first, span.first), min(row.last, span.last)
                if span.has_holes:
                    row.mask = row_of(&p.mask, index, head, query)
            rows[i] = row
            row.q, row.output = row.q + q_stride, row.output + output_stride
            row.lse, row.bias = row.lse + lse_stride, row.bias + bias_stride
            i, query, row.identity = i + group, query + 1, row.identity + 1


cdef void move_to_next_head(const Problem* p, Query* rows, int64_t count) noexcept nogil:
    """Turn the rows of one key head into those of the next. The mask must not tell them apart."""
    cdef int64_t q = p.group * p.q.strides[1], output = p.group * p.output.strides[1]
    cdef int64_t lse = p.group * p.lse.strides[1], bias = p.group * p.bias.strides[1]
    cdef int64_t identity = p.group * p.q.shape[2], i
    for i in range(count):
        rows[i].q += q
        rows[i].output += output
        rows[i].lse += lse
        rows[i].bias += bias
        rows[i].identity += identity


cdef inline int64_t panel_rows(const Problem* p, const Entry* entry) noexcept nogil:
    """A panel computes the union of its rows' keys, so under a small window it should be narrow."""
    if (entry.reach_last - entry.reach_first) // 8 < p.tiles.panel_width // p.group:
        return narrowest_panel(p)
    return p.tiles.panel_width


cdef inline int64_t narrowest_panel(const Problem* p) noexcept nogil:
    return min(p.tiles.panel_width, NARROW_PANEL)


cdef void form_panels(
    Bundle* bundle, int64_t rows, int64_t width, char* states, int64_t state_bytes
) noexcept nogil:
    cdef int64_t n, i
    cdef Panel panel
    cdef const Query* row
    bundle.count, bundle.first, bundle.last = ceil_div(rows, width), FAR, 0
    for n in range(bundle.count):
        panel = Panel(
            &bundle.rows[n * width], min(width, rows - n * width), FAR, 0, 0, FAR, False, True,
            states + n * state_bytes,
        )
        for i in range(panel.count):
            row = &panel.rows[i]
            panel.shared_first = max(panel.shared_first, row.first)
            panel.shared_last = min(panel.shared_last, row.last)
            if row.first < row.last:
                panel.first, panel.last = min(panel.first, row.first), max(panel.last, row.last)
                panel.has_holes |= row.mask != NULL
        bundle.panels[n] = panel
        bundle.first, bundle.last = min(bundle.first, panel.first), max(bundle.last, panel.last)
