# The three passes of fused attention, as Python calls them.
#
# Entries are run in waves. A wave has as many entries as fit the buffer for partial results.

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport int64_t

from fastattn._loops.fused.backward cimport (
    BackwardJob, backward_state_bytes, backward_task, save_totals_task, sum_slices_task,
)
from fastattn._loops.fused.backward_plan cimport (
    copies_bytes, plan_backward, saved_panels, shorter_side,
)
from fastattn._loops.fused.forward cimport TASK_WORK, forward_task, plan_forward
from fastattn._loops.fused.merge cimport (
    MERGED_ROWS, MergeJob, Result, merge_parts_task, merge_results_task,
)
from fastattn._loops.fused.operands cimport Entry
from fastattn._loops.fused.problem cimport Problem, head_work, number_tasks, total_work
from fastattn._loops.fused.tiles cimport Partial, kKeyBlock
from fastattn._loops.fused.weights cimport weights_task
from fastattn._loops.fused.work_items cimport forward_state_bytes, partial_bytes
from fastattn._loops.fused.workspace cimport workspace_bytes
from fastattn._loops.core.arrays cimport Array, rows_from, storage_of, view
from fastattn._loops.core.integers cimport ceil_div
from fastattn._loops.core.rows cimport kAlignment
from fastattn._loops.core.tasks cimport MANY_TASKS, TASKS_PER_THREAD, tasks_wanted
from fastattn._loops.core.threads cimport thread_count
from fastattn._loops.target cimport Tiles


cdef enum:
    PARTIAL_BYTES = 1 << 20  # held at once for each thread, unless one entry needs more

ctypedef int (*WaveRunner)(Problem* wave) except -1


cdef int run_in_waves(Problem* wave, WaveRunner run_wave) except -1:
    """`wave` starts with all entries, whose `partial_bytes` are set."""
    cdef Entry* end = wave.entries + wave.count
    cdef Entry* entry
    cdef int64_t i, used, most = 0, total = 0
    for i in range(wave.count):
        most = max(most, wave.entries[i].partial_bytes)
        total += wave.entries[i].partial_bytes
    cdef int64_t capacity = max(most, min(total, <int64_t>PARTIAL_BYTES * thread_count))
    memory = PyBytes_FromStringAndSize(NULL, capacity + kAlignment)
    cdef char* partials = PyBytes_AS_STRING(memory)
    while wave.entries < end:
        entry, used = wave.entries, 0
        while entry < end and used + entry.partial_bytes <= capacity:
            entry.partials = partials + used
            entry, used = entry + 1, used + entry.partial_bytes
        wave.count = entry - wave.entries
        run_wave(wave)
        wave.entries = entry
    return 0


cdef int run_forward(Problem* p) except -1:
    cdef int64_t i, merged = 0
    cdef Entry* entry
    run(forward_task, p, number_tasks(p), total_work(p), workspace_bytes(p, forward_state_bytes(p)))
    for i in range(p.count):
        entry = &p.entries[i]
        entry.tasks = ceil_div(entry.partial_bytes, MERGED_ROWS * entry.parts * partial_bytes(p))
        merged += entry.partial_bytes
    if not merged:
        return 0
    return run(merge_parts_task, p, number_tasks(p), merged / 4.0, MANY_TASKS * sizeof(Partial))


def attention_forward(AttentionProblem problem, output, lse):
    """`lse` is None, or has a last axis of 1."""
    cdef Problem p = problem.problem
    cdef int64_t i
    if not p.group:
        return
    p.output, p.lse = problem.operand(output), problem.operand(lse)
    p.options.output_storage = storage_of(output)
    cdef double task_work = min(TASK_WORK, total_work(&p) / (TASKS_PER_THREAD * thread_count))
    for i in range(p.count):
        plan_forward(&p, &p.entries[i], task_work)
    run_in_waves(&p, run_forward)


def merge_attention(list parts, output, lse):
    """Each part is an (output, lse) pair in lse's type, shaped (rows, value_dim) and (rows, 1)."""
    cdef const Tiles* tiles = tiles_for(lse.dtype)
    memory = PyBytes_FromStringAndSize(NULL, (len(parts) + 1) * sizeof(Result))
    cdef Result* result = <Result*>PyBytes_AS_STRING(memory)
    cdef MergeJob job
    cdef Array array
    job.tiles, job.itemsize, job.results = &tiles.attention, tiles.itemsize, result
    for outputs, lses in (*parts, (output, lse)):
        array = view(lses)
        result.lse = rows_from(&array, 0)
        array = view(outputs)
        result.output = rows_from(&array, 0)
        result += 1
    job.options.value_dim, job.options.output_storage = view(output).dim, storage_of(output)
    job.parts, job.rows = len(parts), len(output)
    cdef double work = <double>job.rows * job.parts * (job.options.value_dim + 32)
    cdef int64_t tasks = tasks_wanted(work)
    job.task_rows = ceil_div(job.rows, tasks)
    run(merge_results_task, &job, tasks, work, job.parts * sizeof(Partial))


def attention_weights(AttentionProblem problem, weights):
    """Write the softmax weights. The problem must have been given values with no columns."""
    cdef Problem p = problem.problem
    cdef int64_t i
    p.output = problem.operand(weights)
    for i in range(p.count):
        p.entries[i].tasks = p.key_heads * ceil_div(p.q.shape[2] * p.group, p.tiles.panel_width)
    cdef int64_t scratch_bytes = workspace_bytes(&p, forward_state_bytes(&p))
    run(weights_task, &p, number_tasks(&p), 4.0 * weights.size, scratch_bytes)


cdef int run_backward(Problem* p) except -1:
    cdef BackwardJob* job = <BackwardJob*>p
    cdef Entry* entry
    cdef int64_t i, copied = 0, tasks = 1
    cdef int64_t scratch_bytes = workspace_bytes(p, backward_state_bytes(p))
    cdef double work
    for i in range(p.count):
        p.entries[i].tasks = saved_panels(p, &p.entries[i])
    if number_tasks(p):
        run(save_totals_task, p, number_tasks(p), total_work(p) / 2, scratch_bytes)
    job.round = 0
    while tasks:
        work = 0
        for i in range(p.count):
            entry = &p.entries[i]
            entry.tasks = p.key_heads * entry.slices * entry.parts * (job.round < entry.parts)
            work += 2.5 * p.key_heads * head_work(p, entry) / entry.parts if entry.tasks else 0
        tasks = number_tasks(p)
        if tasks:
            run(backward_task, job, tasks, work, scratch_bytes)
        job.round += 1
    for i in range(p.count):
        entry = &p.entries[i]
        entry.tasks = p.key_heads * ceil_div(shorter_side(p, entry), kKeyBlock) * (entry.slices > 1)
        copied += copies_bytes(p, entry)
    return run(sum_slices_task, job, number_tasks(p), copied / 2.0, 0) if copied else 0


def attention_backward(AttentionProblem problem, grad, output, lse, dq, dk, dv):
    """`lse` has a last axis of 1, and it and the three results are in the compute type."""
    cdef BackwardJob job
    cdef Problem* p = &job.problem
    cdef int64_t i
    job.problem = problem.problem
    if not p.key_heads:
        return
    p.output, p.lse, job.grad = problem.operand(output), problem.operand(lse), problem.operand(grad)
    p.options.output_storage, p.options.grad_storage = storage_of(output), storage_of(grad)
    job.query_grad = problem.operand(dq)
    job.key_grad, job.value_grad = problem.operand(dk), problem.operand(dv)
    for i in range(p.count):
        plan_backward(p, &p.entries[i])
    run_in_waves(p, run_backward)
