// The host's part of planning: grids, tile shapes and the layout of the plan tensor.
#include <algorithm>
#include <climits>
#include <numeric>

#include "cuda/attention/common/kernels.h"
#include "cuda/attention/common/tuning.h"
#include "cuda/numeric.cuh"

namespace fd::cuda {
namespace {

// Bounds on what the lengths on the device can ask for.
struct Bounds {
  int64_t rows;      // of one KV head, over the batch
  int64_t seq_rows;  // of one KV head and sequence
  int64_t keys;      // of one sequence
  int64_t seqs;      // the padding tokens count as one more

  explicit Bounds(const AttentionArgs& a)
      : rows(int64_t{a.num_tokens} * a.group),
        seq_rows(a.cu_seqlens_q ? rows : a.group),
        keys(int64_t{a.sequences.table_width} * a.cache.block_size),
        seqs(a.sequences.num_seqs + int64_t{1}) {}

  int64_t tiles(int tile_rows) const { return rows / tile_rows + seqs; }
};

bool is_packed(const FdCache& cache, const FdPaged& scales) {
  const auto starts =
      reinterpret_cast<intptr_t>(scales.data) | scales.block_stride | scales.head_stride;
  return !scales.data || (scales.token_stride == scale_bytes(cache) && starts % 16 == 0);
}

// The view's highest scale, if it ends in the middle of a word.
const char* last_scale(const FdCache& cache, const FdPaged& scales) {
  if (!scales.data) return nullptr;
  const char* last =
      static_cast<const char*>(scales.data) + (cache.num_blocks - 1) * scales.block_stride +
      (cache.num_kv_heads - 1) * scales.head_stride + (cache.block_size - 1) * scales.token_stride;
  return reinterpret_cast<uintptr_t>(last + scale_bytes(cache)) % 4 ? last : nullptr;
}

uint64_t signature_of(const AttentionArgs& a) {
  uint64_t hash = 0xcbf29ce484222325;
  for (int field :
       {a.num_tokens, a.num_heads, a.cache.num_kv_heads, a.cache.head_dim, a.v_head_dim,
        a.cache.block_size, int{a.cache.format}, a.sequences.num_seqs, a.sequences.table_width,
        int{a.cu_seqlens_q != nullptr}, a.window_left, a.window_right, a.chunk_size,
        int{a.tree_mask != nullptr}, a.deterministic, int{a.schedule.sm90},
        int{a.schedule.find_shared}, a.schedule.mma_line().blocks, int{a.schedule.only_hopper}}) {
    hash = (hash ^ static_cast<uint32_t>(field)) * 0x100000001b3;
  }
  return hash;
}

int kernel_dim_for(const FdCache& cache) {
  const FormatInfo& format = kFormats[cache.format];
  for (int dim : kHeadDims) {
    if (!has_kernel(dim, format.rotated, format.v_bits)) continue;
    if (dim >= cache.head_dim && value_dim(dim) >= cache.v_head_dim) return dim;
  }
  fail(FD_INVALID_ARGUMENT, "the CUDA kernels lack a head_dim of ", cache.head_dim);
}

// In one part of a cut tile of the mma kernel, if the sequences have equally many rows.
int part_values(const AttentionArgs& a, const Bounds& most) {
  const int64_t rows = most.rows / std::max(a.sequences.num_seqs, 1);
  return std::min<int64_t>(rows, kNarrowRows) * value_dim(a.kernel_dim);
}

// Whether every sequence could have equally many tokens, as when drafts are verified.
bool looks_like_drafts(const AttentionArgs& a) {
  return a.num_tokens % std::max(a.sequences.num_seqs, 1) == 0 &&
         a.num_tokens < kFewestBudgetTokens;
}

// Whether the sequences are narrow on average.
bool has_few_rows(const AttentionArgs& a, const Bounds& most) {
  return most.rows <= int64_t{kNarrowRows} * std::max(a.sequences.num_seqs, 1);
}

// Whether the one block that merges a tile in the mma kernel would set the time.
bool merges_slowly(const AttentionArgs& a, const Bounds& most, int num_sms) {
  const int64_t tiles = int64_t{a.sequences.num_seqs} * a.cache.num_kv_heads;
  if (part_values(a, most) < kLargePartValues || tiles * kMinPartsForHopper > num_sms) return false;
  return !a.quantized || tiles <= kMostLongCodeTiles || tiles * most.keys <= kMostCodeKeys;
}

// One launch beats two. But only the mma kernel shares prefixes, and it widens few rows of codes
// faster: twice as fast with huge heads.
bool hopper_takes_narrow_tiles(const AttentionArgs& a, const Bounds& most, bool may_share,
                               int num_sms) {
  const bool huge = is_huge(a.kernel_dim);
  if (a.group > kNarrowRows || (huge && !a.quantized)) return true;
  if (a.deterministic) return !huge;  // decode must multiply as prefill does
  const int seqs = std::max(a.sequences.num_seqs, 1);
  const bool large = seqs * std::min<int64_t>(most.keys, a.reach_left) >=
                     kSecondLaunchBytes / a.schedule.key_bytes;
  const bool may_save = may_share && seqs > 2 && large;
  if (huge || has_few_rows(a, most)) return !may_save && merges_slowly(a, most, num_sms);
  // If each sequence verifies as many drafts, none is narrow.
  if (looks_like_drafts(a) && (!a.quantized || a.num_tokens / seqs <= kMostDraftTokens))
    return true;
  const bool many_codes = a.quantized && seqs >= kMinNarrowCodeSeqs && large;
  return !many_codes && (!may_save || seqs < kMinSharingSeqs);
}

LineSchedule line_of(const AttentionArgs& a, int rows, int blocks, int step, int piece_cost,
                     float merge_cost) {
  const int abreast = std::gcd(a.cache.num_kv_heads, blocks);
  return {rows,
          Divisor::of(rows),
          blocks,
          step,
          Divisor::of(abreast),
          Divisor::of(a.cache.num_kv_heads / abreast),
          blocks / abreast,
          a.deterministic ? 0 : piece_cost,  // its steps are whole segments
          merge_cost};
}

void describe_lines(AttentionArgs& a, const Bounds& most, const DeviceInfo& device) {
  const int mma_blocks = std::max(1, device.shared_bytes_per_sm / (kMmaSharedBytes + 1024));
  const float merge_cost =
      std::max(float(part_values(a, most)) / kMergedValuesPerStep, 1.f / merges_per_step(false));
  a.schedule.lines[0] = line_of(a, kNarrowRows, device.num_sms * mma_blocks,
                                mma_step_keys(a.kernel_dim, kFormats[a.cache.format].bits),
                                a.quantized ? kQuantizedPieceCost : kPieceCost, merge_cost);
  const int piece_cost =
      hopper_narrow_piece_cost(a.kernel_dim, a.quantized, std::min(a.group, kWarpgroupRows));
  a.schedule.lines[1] =
      line_of(a, kWarpgroupRows, device.num_sms, hopper_step_keys(a.kernel_dim, a.quantized),
              piece_cost, 1.f / merges_per_step(true));
}

void choose_kernels(AttentionArgs& a, const Bounds& most, const DeviceInfo& device) {
  const int head_dim = a.kernel_dim;
  const bool quantized = a.quantized, huge = is_huge(head_dim);
  Schedule& s = a.schedule;
  s.key_bytes = a.cache.num_kv_heads * (row_bytes(a.cache) + v_row_bytes(a.cache));
  s.sm90 = use_hopper_kernels(device);
  // Over a shared prefix all queries must see the same keys with the same bias.
  const bool may_share = !a.deterministic && !huge && a.window_left < 0 && a.chunk_size == 0 &&
                         !a.alibi_slopes && a.sequences.num_seqs > 1 &&
                         most.keys > kMinSharedTokens;
  s.only_hopper = s.sm90 && hopper_takes_narrow_tiles(a, most, may_share, device.num_sms);
  // This saves a launch. Should a sequence be wide after all, the mma kernel can run it too.
  const bool only_mma = !s.only_hopper && !huge && looks_like_drafts(a) && has_few_rows(a, most);
  s.hopper = s.sm90 && !only_mma;
  s.find_shared = may_share && a.group <= kNarrowRows && !s.only_hopper;
  const LineSchedule& mma = s.mma_line();
  // Memory is slow to give less than 256 bytes at a time, unless the next head's follow at once.
  s.paired = s.sm90 && mma.abreast.value % 2 == 0 && row_bytes(a.cache) < 256 &&
             a.cache.k.head_stride < a.cache.k.token_stride;
  s.plain_copies = !s.paired && !a.padded && a.packed_scales;
  // Huge heads fill a warp's registers, so the mma kernel has no wide form for them. Deterministic
  // wide tiles are never cut, so there must be enough of them to keep the card busy.
  const bool few = most.rows * a.cache.num_kv_heads <= kWarpgroupRows * device.num_sms;
  const bool all_narrow = a.deterministic ? few || !s.only_hopper : huge && !s.hopper;
  int& limit = s.lines[s.only_hopper].limit;
  if (all_narrow) limit = INT_MAX;
  s.any_wide = most.seq_rows > limit;
  s.either = s.hopper && !s.only_hopper && s.any_wide && !huge;
  s.wide[0].rows =
      Divisor::of(s.hopper ? hopper_rows(head_dim, quantized, /*widens=*/quantized) : kMmaWideRows);
  s.wide[1].rows = Divisor::of(hopper_rows(head_dim, quantized, /*widens=*/false));
  s.wide_blocks = s.lines[s.hopper].blocks;
  s.wide_step = s.lines[s.hopper].step;
  s.max_tile_pieces = a.deterministic ? 1 : s.hopper ? s.wide_blocks : kMaxMmaPieces;
}

// None, unless the batch may be worth widening.
int room_for_widened_runs(const AttentionArgs& a, const Bounds& most) {
  const int64_t seqs = a.sequences.num_seqs;
  const bool may_pay = a.quantized && a.schedule.hopper && a.schedule.any_wide &&
                       most.seq_rows > kMinWidenedRows && a.num_tokens > kMostDraftTokens * seqs;
  if (!may_pay) return 0;
  const int64_t keys = std::min(seqs, most.rows / kMinWidenedRows) * most.keys;
  const int64_t room = kMaxWidenedBytes / widened_run_bytes(a.kernel_dim);
  return std::min(std::min(keys / kRunTokens, room) * a.cache.num_kv_heads, room);
}

// Gives a line its runs of scratch rows, and returns how many rows they have.
int64_t divide_line_scratch(AttentionArgs& a, const Bounds& most, bool hopper) {
  LineSchedule& line = a.schedule.lines[hopper];
  const int64_t run = (a.deterministic ? ceil_div(most.keys, kSegmentTokens) : 2) *
                      std::min<int64_t>(line.rows.value, most.seq_rows);
  const int64_t units = most.tiles(line.rows.value) * a.cache.num_kv_heads;
  const int64_t runs = (a.deterministic && !hopper ? 2 : 1) * line.blocks;
  line.run_per_unit = a.deterministic && units < runs;
  const int64_t rows = run * (line.run_per_unit ? units : runs);
  line.run_rows = run;
  line.head_rows = rows / line.abreast.value;
  return rows;
}

// Divides the scratch rows, and returns how many there are.
int64_t divide_scratch(AttentionArgs& a, const Bounds& most) {
  Schedule& s = a.schedule;
  const int64_t heads = a.cache.num_kv_heads;
  const int64_t narrow = std::max(divide_line_scratch(a, most, s.only_hopper),
                                  s.either ? divide_line_scratch(a, most, true) : 0);
  const int64_t narrow_rows = heads * std::min(most.rows, most.seqs * kNarrowRows);
  const int64_t shared = s.find_shared
                             ? std::clamp<int64_t>(2 * s.mma_line().blocks * kMmaWideRows,
                                                   narrow_rows, narrow_rows * kMaxMmaPieces)
                             : 0;
  s.max_cut_pieces =
      !s.any_wide || a.deterministic
          ? 0
          : std::min<int64_t>(kCutWaves * s.wide_blocks,
                              most.tiles(s.wide[0].rows.value) * heads * s.max_tile_pieces);
  const int kinds = s.widened_room > 0 ? 2 : 1;
  const int64_t most_rows = s.wide[kinds - 1].rows.value;
  s.fold_rows =
      a.deterministic && s.only_hopper ? std::min(most_rows, ceil_div(most.seq_rows, 16) * 16) : 0;
  const int64_t wide = s.max_cut_pieces * most_rows + int64_t{s.wide_blocks} * s.fold_rows;
  const int64_t total = narrow + shared + kinds * wide;
  require(total <= INT_MAX / kCountersPerTile && most.rows * heads <= INT_MAX / 2,
          "the batch is too large for one call: ", a.num_tokens, " tokens of ", a.num_heads,
          " heads, and up to ", most.keys, " keys in a row of block_table");
  s.shared_partial = narrow;
  s.shared_rows = shared;
  s.wide[0].partial = narrow + shared;
  s.wide[1].partial = narrow + shared + wide;
  return total;
}

int64_t lay_out(AttentionArgs& a, const Bounds& most, int64_t scratch_rows) {
  Schedule& s = a.schedule;
  const int64_t heads = a.cache.num_kv_heads;
  const LineSchedule& line = s.lines[s.only_hopper];  // with `either`, the one with more blocks
  const int64_t narrow_tiles = line.limit == INT_MAX ? most.tiles(line.rows.value) : most.seqs;
  const int64_t wide_tiles = s.any_wide ? most.tiles(s.wide[0].rows.value) : 0;
  const int64_t shared_tiles = s.find_shared ? most.seqs : 0;
  s.many_pieces = narrow_tiles * heads > kManyNarrowPieces;

  int64_t bytes = 0;
  const auto place = [&](auto*& array, int64_t count) {
    array = reinterpret_cast<std::remove_reference_t<decltype(array)>>(
        reinterpret_cast<uintptr_t>(a.plan) + bytes);
    bytes += ceil_div(count * int64_t{sizeof *array}, 128) * 128;
  };
  PlanView& v = a.view;
  place(v.header, 1);
  place(v.progress, 1);
  place(v.narrow, line.blocks + narrow_tiles * heads);
  place(v.queue, (wide_tiles + shared_tiles) * heads + 2 * s.max_cut_pieces +
                     (s.find_shared ? kCutWaves * line.blocks : 0));
  place(v.shared_tokens, s.find_shared ? a.num_tokens : 0);
  place(v.seq_lens, most.seqs);
  place(v.q_offsets, most.seqs);
  place(v.first_blocks, most.seqs);
  place(v.line, 1);
  place(v.first_tile, most.seqs);
  place(v.narrow_tiles, narrow_tiles);
  place(v.queue_tiles, std::max(wide_tiles, shared_tiles));
  place(v.counters, scratch_rows * kCountersPerTile);
  place(v.partial_lse, scratch_rows);
  place(v.partial_out, scratch_rows * value_dim(a.kernel_dim));
  place(v.widened, s.widened_room > 0 ? most.seqs : 0);
  place(v.widened_scratch, int64_t{s.widened_room} * widened_run_bytes(a.kernel_dim));
  return bytes;
}

}  // namespace

int64_t make_schedule(AttentionArgs& a) {
  const DeviceInfo& device = device_info(a.queue.device_id);
  a.fault = device.fault;
  a.group = a.num_heads / a.cache.num_kv_heads;
  a.biased = a.softcap > 0.f || a.alibi_slopes;
  a.by_group = Divisor::of(a.group);
  a.quantized = kFormats[a.cache.format].scaled;
  a.packed_scales = is_packed(a.cache, a.cache.k_scale) && is_packed(a.cache, a.cache.v_scale);
  a.scale_bytes = scale_bytes(a.cache);
  a.last_scales[0] = last_scale(a.cache, a.cache.k_scale);
  a.last_scales[1] = last_scale(a.cache, a.cache.v_scale);
  a.scale_pitch = a.packed_scales ? a.scale_bytes : 4;
  a.by_block = Divisor::of(a.cache.block_size);
  a.reach_left = a.window_left < 0 ? kUnbounded : a.window_left;
  a.reach_right = a.window_right < 0 ? kUnbounded : a.window_right;
  a.by_chunk = Divisor::of(a.chunk_size == 0 ? kUnbounded : a.chunk_size);
  a.kernel_dim = kernel_dim_for(a.cache);
  a.padded = a.cache.head_dim < a.kernel_dim || a.v_head_dim < value_dim(a.kernel_dim);
  const Bounds most(a);
  describe_lines(a, most, device);
  choose_kernels(a, most, device);
  a.schedule.widened_room = room_for_widened_runs(a, most);
  a.schedule.signature = signature_of(a);
  return lay_out(a, most, divide_scratch(a, most));
}

}  // namespace fd::cuda
