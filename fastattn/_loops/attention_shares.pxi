# One share of the forward pass: a bundle of rows against every key that it sees, or a part.

cdef inline int64_t forward_state_bytes(const Problem* p) noexcept nogil:
    return p.tiles.panel_width * (
        2 * p.itemsize + padded_bytes(p, p.k.dim) + padded_bytes(p, p.v.dim)
    )


cdef inline int64_t partial_bytes(const Problem* p) noexcept nogil:
    return padded_bytes(p, 2 + p.v.dim)


cdef inline char* partial_of(
    const Problem* p, const Entry* entry, int64_t key_head, int64_t row, int64_t part
) noexcept nogil:
    row += key_head * entry.queries * p.group
    return entry.partials + (row * entry.parts + part) * partial_bytes(p)


cdef struct Share:
    const Entry* entry
    int64_t head
    int64_t first_row
    int64_t rows
    int64_t part
    int64_t first_key
    int64_t last_key


cdef inline int64_t count_shares(const Problem* p, const Entry* entry) noexcept nogil:
    return p.key_heads * ceil_div(entry.queries * p.group, BUNDLE_ROWS) * entry.parts


cdef Share find_share(const Problem* p, const Entry* entry, int64_t number) noexcept nogil:
    cdef int64_t rows = entry.queries * p.group, bundles = ceil_div(rows, BUNDLE_ROWS), keys
    cdef Share share
    share.entry = entry
    share.part, number = number % entry.parts, number // entry.parts
    share.head, share.first_row = number // bundles, (bundles - 1 - number % bundles) * BUNDLE_ROWS
    share.rows = min(BUNDLE_ROWS, rows - share.first_row)
    share.first_key, share.last_key = keys_of_rows(p, entry, share.first_row, share.rows)
    if entry.parts > 1:
        keys = ceil_div(max(share.last_key - share.first_key, 0), entry.parts * kKeyBlock)
        share.first_key += share.part * keys * kKeyBlock
        share.last_key = min(share.first_key + keys * kKeyBlock, share.last_key)
    return share


cdef void expect_after(
    Lookahead* ahead, const Problem* p, const Share* share, const Share* following
) noexcept nogil:
    """Queue what comes after a share's last block: its output, and the start of the next."""
    expect_queries(ahead, p, &p.output, share.entry, share.head, share.first_row, share.rows)
    if following:
        share = following
        expect_queries(ahead, p, &p.q, share.entry, share.head, share.first_row, share.rows)
        expect_keys(ahead, p, share.entry, share.head, share.first_key, share.last_key)


cdef inline bint is_decoded(const Problem* p, const Share* share) noexcept nogil:
    return share.rows <= p.tiles.decode_width and not p.options.dropout


cdef bint attend_share(
    const Problem* p, const Share* share, const Share* following, bint careful,
    const Workspace* space,
) noexcept nogil:
    """Attend the bundle's panels, and return whether their outputs are finite."""
    cdef Bundle* bundle = space.bundle
    cdef const ForwardTiles* tiles = &p.tiles.decode if is_decoded(p, share) else &p.tiles.panel
    cdef Lookahead ahead
    cdef KeyBlock block
    cdef bint finite = True
    cdef int64_t n
    for n in range(bundle.count):
        bundle.panels[n].is_fresh = True
        tiles.start(p.options, bundle.panels[n])
    cdef int64_t first = max(share.first_key, bundle.first), last = min(share.last_key, bundle.last)
    while first < last:
        block = read_block(
            p, share.entry, share.head, first, min(first + kKeyBlock, last), bundle.count > 1,
            space.staging,
        )
        first = block.end
        forget(ahead)
        if first < last:
            expect_keys(&ahead, p, share.entry, share.head, first, last)
        else:
            expect_after(&ahead, p, share, following)
        for n in range(bundle.count):
            tiles.attend(p.options, bundle.panels[n], block, careful, ahead, space.for_tiles)
    for n in range(bundle.count):
        finite &= tiles.finish(p.options, bundle.panels[n], share.entry.parts > 1)
    return finite


cdef bint is_brief(const Problem* p, const Share* share, const Bundle* bundle) noexcept nogil:
    """Whether the brief tile can take a share. With wider values it would gain nothing."""
    cdef int64_t lanes = p.tiles.panel_width // 2
    return (
        0 < bundle.last - bundle.first <= kKeyBlock and share.entry.parts == 1
        and not is_decoded(p, share) and p.options.output_storage == kNative
        and p.v.dim <= 4 * lanes and p.v.dim & (lanes - 1) == 0
    )


cdef bint attend_brief_share(
    const Problem* p, const Share* share, const Share* following, const Workspace* space
) noexcept nogil:
    cdef Bundle* bundle = space.bundle
    cdef Lookahead ahead
    cdef bint finite = True
    cdef int64_t n
    cdef KeyBlock block = read_block(
        p, share.entry, share.head, bundle.first, bundle.last, bundle.count > 1, space.staging
    )
    forget(ahead)
    expect_after(&ahead, p, share, following)
    for n in range(bundle.count):
        finite &= p.tiles.attend_briefly(p.options, bundle.panels[n], block, ahead, space.for_tiles)
    return finite


cdef void repair_share(const Problem* p, const Share* share, const Workspace* space) noexcept nogil:
    """Rule out the two needless causes of an output that is not finite.

    One is a hidden NaN. The other is a sum that overflows before it is divided by the total.
    """
    if attend_share(p, share, NULL, True, space):
        return
    cdef Problem shrunk = p[0]
    while shrunk.options.headroom * share.entry.keys > 0.5:
        shrunk.options.headroom /= 2
    attend_share(&shrunk, share, NULL, True, space)


cdef void form_share(const Problem* p, const Share* share, const Workspace* space) noexcept nogil:
    cdef Query* queries = space.bundle.rows
    cdef int64_t i
    describe_rows(p, share.entry, share.head, share.first_row, share.rows, queries)
    for i in range(share.rows if share.entry.parts > 1 else 0):
        queries[i].lse = partial_of(p, share.entry, share.head, share.first_row + i, share.part)
        queries[i].output = queries[i].lse + 2 * p.itemsize
    form_panels(
        space.bundle, share.rows, panel_rows(p, share.entry), space.states, forward_state_bytes(p)
    )
