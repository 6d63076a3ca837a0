// How the Hopper kernel merges cut tiles. Their parts are large, so no one block does it: once a
// block has run out of pieces, it merges a share of each tile to which it gave parts. Every other
// piece is with a running block by then, so waiting for the parts cannot deadlock.
#pragma once

#include "cuda/attention/common/result.cuh"
#include "cuda/attention/sm90/cuts.cuh"

namespace fd::cuda {

// A deterministic piece gives a part for each segment.
__device__ inline int parts_of(const AttentionArgs& a, const Piece& piece) {
  return a.deterministic ? Steps<kSegmentTokens>(piece).count : 1;
}

// Calls visit(Element{}) with the type that a piece's parts are stored in. Storing and merging many
// long rows takes as long as several steps, so those are rounded like the output. Beside the error
// of codes that is worth it sooner. float16 lacks the range for it, and deterministic parts must
// give the bits of `Result::fold`.
template <typename Shared, typename Visit>
__device__ inline void with_part_type(const AttentionArgs& a, const Piece& piece, Visit visit) {
  constexpr bool kLongRows = Shared::kValueDim >= (Shared::kQuantized ? 256 : 512);
  if constexpr (kLongRows && std::is_same_v<typename Shared::T, bf16>) {
    if (!a.deterministic && piece.num_rows > kNarrowRows) return visit(bf16{});
  }
  visit(float{});
}

// Each consumer warp has one.
template <typename Shared>
class Merger {
 public:
  __device__ explicit Merger(const AttentionArgs& a) : a_(a) {}

  // Call once this warp has stored its rows of the piece's parts.
  __device__ void count(const Piece& piece) const {
    __syncwarp();
    if (lane_id() == 0) add_release(words_of(a_, piece, 0) + kStored, parts_of(a_, piece));
  }

  // The oldest comes first, since its tile is the likeliest to be complete.
  __device__ void merge_shares(const CutList& cuts, int warp) const {
    int left = uniform(cuts.size());
    if (left == 0) return;
    for (Coming next(a_.view.narrow, cuts.first()); left > 0; --left) {
      const Piece piece = next.get();
      const uint32_t parts = parts_of(a_, piece), all = piece.count * kWarps;
      uint32_t* counters = words_of(a_, piece, 0);
      const int next_id = left > 1 ? *CutList::link(a_, piece) : -1;
      while (__any_sync(kAllLanes, load_acquire(counters + kStored) < all)) __nanosleep(50);
      const uint32_t before = lane_id() == 0 ? atomicAdd(counters + kSeen, parts) : 0;
      next = Coming(a_.view.narrow, next_id);
      with_part_type<Shared>(a_, piece, [&](auto element) {
        using Pack = ScratchPack<kValueDim, decltype(element)>;
        // Whichever takes fewer trips to memory.
        const bool long_share = piece.num_rows * Pack::kInRow > 2 * 32 * kWarps * piece.count;
        piece.count <= 8 || long_share ? merge<Pack, sizeof element, 8>(piece, parts, warp)
                                       : merge<Pack, 1, 16>(piece, parts, warp);
      });
      if (lane_id() == 0 && before + parts == all) counters[kStored] = counters[kSeen] = 0;
      __syncwarp();
    }
  }

 private:
  using T = typename Shared::T;
  static constexpr int kValueDim = Shared::kValueDim, kWarps = 4 * Shared::kConsumers;

  // A thread takes a strand: kPacks packs that are spread evenly over a row. It has kParts parts
  // under way. This code runs once, and takes longer to fetch than to run, so it is kept short.
  template <typename Pack, int kPacks, int kParts>
  __device__ void merge(const Piece& piece, int own_parts, int warp) const {
    constexpr uint32_t kStrands = Pack::kInRow / kPacks;  // of a row
    static_assert(kStrands % 4 == 0);
    const int64_t all = piece.num_rows * kStrands;
    const uint32_t begin = all * piece.index / piece.count,
                   end = all * (piece.index + own_parts) / piece.count;
#pragma unroll 1
    for (uint32_t strands = begin + 32 * warp; strands < end; strands += 32 * kWarps) {
      const uint32_t strand = min(strands + lane_id(), end - 1);  // the last one repeats
      const uint32_t row = strand / kStrands, place = strand % kStrands;
      Fold fold;
      float totals[kPacks][Pack::kTiles][2] = {};
#pragma unroll 1
      for (int first = 0; first < piece.count; first += kParts)
        add_parts<Pack, kParts>(piece, first, row, place, fold, totals);
      store(Query(a_, piece, row), place, fold, totals);
    }
  }

  template <typename Pack, int kParts, int kPacks>
  __device__ void add_parts(const Piece& piece, int first, uint32_t row, uint32_t place, Fold& fold,
                            float (&totals)[kPacks][Pack::kTiles][2]) const {
    float lse[kParts];
    typename Pack::Words words[kParts][kPacks] = {};
    const uint64_t stride = uint32_t(piece.partial_stride);
    const uint32_t stored = piece.partial + row + first * piece.partial_stride;
    const auto* packs = Pack::row(a_, stored) + place;
#pragma unroll
    for (int n = 0; n < kParts; ++n) {
      const bool exists = n < piece.count - first;
      lse[n] = exists ? __ldcg(a_.view.partial_lse + stored + n * stride) : -INFINITY;
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
        if (exists)
          words[n][i] = __ldcg(packs + n * stride * Pack::kRowWords + i * Pack::kInRow / kPacks);
      }
    }
    __syncwarp();  // or ptxas would wait for some loads before it starts the others
#pragma unroll
    for (int n = 0; n < kParts; ++n) {
      const Fold::Weights weights = fold.add(lse[n]);
#pragma unroll
      for (int j = 0; j < 2 * Pack::kTiles * kPacks; ++j) {
        const int i = j / (2 * Pack::kTiles), tile = j / 2 % Pack::kTiles;
        float& total = totals[i][tile][j % 2];
        total = weights(total, float(bits_as<Pack>(words[n][i]).at[tile][j % 2]));
      }
    }
  }

  template <int kPacks, int kTiles>
  __device__ void store(const Query& query, uint32_t place, const Fold& fold,
                        const float (&totals)[kPacks][kTiles][2]) const {
    const int first = place / 4 * 8 * kTiles + place % 4 * 2;
    T* out = query.in<T>(a_.out) + first;
    const Sink sink(sink_of(a_, query.head), fold.lse());
    const float kept = sink.kept(), factor = fold.factor();
#pragma unroll
    for (int j = 0; j < kTiles * kPacks; ++j) {
      const int i = j / kTiles, tile = j % kTiles;
      const int column = i * kValueDim / kPacks + 8 * tile;
      const float (&pair)[2] = totals[i][tile];
      store_if(first + column < a_.v_head_dim, out + column,
               output_pair<T>(__fmul_rn(pair[0], factor), __fmul_rn(pair[1], factor), kept));
    }
    if (a_.lse && place == 0)
      a_.lse[int64_t{query.token} * a_.num_heads + query.head] = sink.lse() * kLn2;
  }

  const AttentionArgs& a_;
};

}  // namespace fd::cuda
