// Softmax and its gradient, down the rows of ragged sequences.
//
// Each operator is a reduction of a sequence to Stats and a pass that applies them. It is written
// twice: for one column, with the sequence along the lanes (Flat), and for a vector of columns,
// with a column in each lane (Columns).
#pragma once

#include "sequence/tiles.h"
#include "simd/softmax.h"

namespace fastattn {
namespace {

template <class T>
struct Stats {
  Vec<T> total;
  Vec<T> peak;
};

// Rows begin..end of a lone contiguous column.
template <class T>
struct Flat {
  const SequenceOperands& operands;
  int64_t begin, end;

  FASTATTN_INLINE T* of(const Rows& rows) const { return reinterpret_cast<T*>(rows.data) + begin; }
};

// Rows begin..end of one vector of columns.
template <class T, class Lanes>
struct Columns {
  const SequenceOperands& operands;
  int64_t begin, end, column;
  Lanes lanes;

  FASTATTN_INLINE Vec<T> get(const Rows& rows, int64_t i) const {
    return lanes.load(row<T>(rows, i) + column);
  }
  FASTATTN_INLINE void put(int64_t i, Vec<T> v) const {
    lanes.store(row<T>(operands.out, i) + column, v);
  }
};

// reduce() leaves exp(x - peak) in `out`, and finish() scales that.
template <class T>
struct SequenceSoftmax {
  static FASTATTN_INLINE Stats<T> reduce(const Flat<T>& s) {
    const T* x = s.of(s.operands.x);
    const Vec<T> peak = row_max(x, s.end - s.begin);
    return {row_exp(x, s.end - s.begin, peak, s.of(s.operands.out)), peak};
  }
  static FASTATTN_INLINE void finish(const Flat<T>& s, Vec<T> factor) {
    row_scale(s.of(s.operands.out), s.end - s.begin, factor);
  }

  template <class Lanes, class Put>
  static FASTATTN_INLINE Stats<T> reduce(const Columns<T, Lanes>& s, Put put) {
    Vec<T> total{}, peak = splat(kLowest<T>);
    for (int64_t i = s.begin; i < s.end; ++i) peak = max(s.get(s.operands.x, i), peak);
    for (int64_t i = s.begin; i < s.end; ++i) {
      const Vec<T> e = exp<T>(s.get(s.operands.x, i) - peak);
      put(i, e);
      total += e;
    }
    return {total, peak};
  }
  template <class Lanes>
  static FASTATTN_INLINE Stats<T> reduce(const Columns<T, Lanes>& s) {
    return reduce(s, [&](int64_t i, Vec<T> e) FASTATTN_LAMBDA { s.put(i, e); });
  }
  template <class Lanes>
  static FASTATTN_INLINE void finish(const Columns<T, Lanes>& s, Vec<T> factor) {
    for (int64_t i = s.begin; i < s.end; ++i) s.put(i, s.get(s.operands.out, i) * factor);
  }

  static void write_lse(Stats<T> stats, int64_t count, T* lse) {
    for (int64_t k = 0; k < count; ++k) lse[k] = stats.peak[k] + log(stats.total[k]);
  }

  static FASTATTN_INLINE void whole(const Flat<T>& s, int64_t sequence) {
    const Stats<T> stats = reduce(s);
    finish(s, normalizer<T>(stats.total));
    if (s.operands.lse.data) write_lse(stats, 1, row<T>(s.operands.lse, sequence));
  }
  // The exponentials are kept on the stack rather than in `out`, since loading what a partial store
  // has just written stalls the CPU.
  template <class Lanes>
  static FASTATTN_INLINE void whole(const Columns<T, Lanes>& s, int64_t sequence) {
    Vec<T> terms[kColumnBlock];
    const auto keep = [&](int64_t i, Vec<T> e) FASTATTN_LAMBDA { terms[i - s.begin] = e; };
    const Stats<T> stats = reduce(s, keep);
    const Vec<T> factor = normalizer<T>(stats.total);
    for (int64_t i = s.begin; i < s.end; ++i) s.put(i, terms[i - s.begin] * factor);
    if (s.operands.lse.data)
      write_lse(stats, s.lanes.size, row<T>(s.operands.lse, sequence) + s.column);
  }
};

// out = y * (x - sum(x * y)), where x is the gradient of y.
template <class T>
struct SequenceSoftmaxBackward {
  static FASTATTN_INLINE Stats<T> reduce(const Flat<T>& s) {
    return {row_dot(s.of(s.operands.x), s.of(s.operands.y), s.end - s.begin), Vec<T>{}};
  }
  static FASTATTN_INLINE void finish(const Flat<T>& s, Vec<T> mean) {
    row_softmax_gradient(s.of(s.operands.x), s.of(s.operands.y), s.end - s.begin, mean,
                         s.of(s.operands.out));
  }

  template <class Lanes>
  static FASTATTN_INLINE Stats<T> reduce(const Columns<T, Lanes>& s) {
    Vec<T> total{};
    for (int64_t i = s.begin; i < s.end; ++i) {
      total = fma(s.get(s.operands.x, i), s.get(s.operands.y, i), total);
    }
    return {total, Vec<T>{}};
  }
  template <class Lanes>
  static FASTATTN_INLINE void finish(const Columns<T, Lanes>& s, Vec<T> mean) {
    for (int64_t i = s.begin; i < s.end; ++i) {
      s.put(i, s.get(s.operands.y, i) * (s.get(s.operands.x, i) - mean));
    }
  }

  template <class Span>
  static FASTATTN_INLINE void whole(const Span& s, int64_t) {
    finish(s, reduce(s).total);
  }
};

// Calls visit(span, first column) for the spans that cover rows begin..end.
template <class T, class Visit>
FASTATTN_INLINE void for_each_span(const SequenceOperands& operands, int64_t begin, int64_t end,
                                   Visit visit) {
  if (operands.columns == 1) return visit(Flat<T>{operands, begin, end}, 0);
  for_each_vector<T>(operands.columns, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
    visit(Columns<T, decltype(lanes)>{operands, begin, end, operands.first_column + k, lanes}, k);
  });
}

template <class T, class Op>
void whole_sequences(const SequenceOperands& given, const int64_t* offsets, int64_t first,
                     int64_t end) {
  const SequenceOperands operands = given;
  for (int64_t i = first; i < end; ++i) {
    for_each_span<T>(operands, offsets[i], offsets[i + 1],
                     [&](const auto& span, int64_t) FASTATTN_LAMBDA { Op::whole(span, i); });
  }
}

template <class T, class Op>
void reduce_piece(const SequenceOperands& given, int64_t begin, int64_t end, double* stats) {
  const SequenceOperands operands = given;
  for_each_span<T>(operands, begin, end, [&](const auto& span, int64_t column) FASTATTN_LAMBDA {
    const Stats<T> found = Op::reduce(span);
    for (int64_t k = 0; k < least(kLanes<T>, operands.columns - column); ++k) {
      stats[column + k] = found.total[k];
      stats[operands.columns + column + k] = found.peak[k];
    }
  });
}

template <class T, class Op>
void finish_piece(const SequenceOperands& given, int64_t begin, int64_t end, const double* stats) {
  const SequenceOperands operands = given;
  for_each_span<T>(operands, begin, end, [&](const auto& span, int64_t column) FASTATTN_LAMBDA {
    T merged[kLanes<T>];  // a lone column fills every lane
    for (int k = 0; k < kLanes<T>; ++k)
      merged[k] = T(stats[least(column + k, operands.columns - 1)]);
    Op::finish(span, load(merged));
  });
}

}  // namespace
}  // namespace fastattn
