/* These kernels follow kernels/digest.h. Their items travel as arguments, since an upload may have to wait.
 */
#include "backends/cuda/kernels/fault.cuh"
#include "backends/cuda/kernels/launch.cuh"
#include "kernels/digest.h"

namespace lk {
namespace {

constexpr int most_blocks_of_piece = 1024, warp_threads = 32;
constexpr int64_t block_words = 32 * block_threads;

/* A batch holds several pieces, each of which has a run of blocks. */
template <typename Piece> struct Batch {
  static constexpr int capacity = 3900 / (sizeof(Piece) + sizeof(int));
  int count;
  int first_block[capacity + 1];
  Piece pieces[capacity];
};

/* A share is this thread's piece, its place among the threads that work on that piece, and their number. */
struct Share {
  int piece;
  int64_t thread, threads;
};

template <typename Piece> __device__ Share share_of(const Batch<Piece> &batch) {
  int piece = last_at_most(batch.first_block, batch.count, blockIdx.x);
  return {piece, (int64_t)((int)blockIdx.x - batch.first_block[piece]) * block_threads + threadIdx.x,
          (int64_t)(batch.first_block[piece + 1] - batch.first_block[piece]) * block_threads};
}

int64_t length_of(const lk_digest_piece &piece) { return piece.bytes / 4; }
int64_t length_of(const lk_finite_piece &piece) { return piece.count; }

template <typename Piece, typename Kernel, typename... Arguments>
lk_status launch_pieces(lk_device *device, Kernel kernel, const Piece *pieces, int64_t count,
                        const Arguments &...arguments) {
  constexpr int capacity = Batch<Piece>::capacity;
  for (int64_t done = 0; done < count; done += capacity) {
    Batch<Piece> batch = {(int)LK_MIN(capacity, count - done), {}, {}};
    for (int i = 0; i < batch.count; i++) {
      batch.pieces[i] = pieces[done + i];
      int64_t blocks = LK_MIN(length_of(batch.pieces[i]) / block_words + 1, most_blocks_of_piece);
      batch.first_block[i + 1] = batch.first_block[i] + (int)blocks;
    }
    LK_TRY(launch(device, kernel, batch.first_block[batch.count], batch, arguments...));
  }
  return LK_OK;
}

__device__ void raise_alarm(const lk_cuda_faults &faults) {
  faults.flags->braked = 1;
  record_fault(faults, LK_CUDA_ALARM, 0, 0);
}

__global__ void digest_kernel(const __grid_constant__ Batch<lk_digest_piece> batch, lk_digest_header *header,
                              bool is_post_step) {
  Share share = share_of(batch);
  const lk_digest_piece piece = batch.pieces[share.piece];
  int64_t first = 0, end = 0, aligned = (uintptr_t)piece.data % 4 == 0 ? piece.bytes / 4 : 0;
  lk_digest_window(&piece, header, &first, &end);
  uint32_t sum = 0;
  for (int64_t i = first + share.thread; i < end; i += share.threads) {
    uint32_t word = i < aligned ? ((const uint32_t *)piece.data)[i] : lk_digest_word_by_bytes(&piece, i);
    sum += lk_digest_mix(word, (uint32_t)i);
  }
  /* A whole warp takes this branch or none of it does. */
  bool is_full_warp = first + share.thread - share.thread % warp_threads + warp_threads <= end;
  if (is_full_warp && end - first > LK_LEAST_WINDOW) {
    for (int distance = warp_threads / 2; distance > 0; distance /= 2)
      sum += __shfl_xor_sync(0xFFFFFFFFU, sum, distance);
    if (share.thread % warp_threads != 0) return;
  }
  if (sum == 0) return;
  lk_slot_digests *slot = &lk_slots_after(header)[piece.slot];
  atomicAdd(is_post_step ? &slot->post_step : &slot->current, sum);
  if (!is_post_step) atomicAdd(&header->total, sum);
}

lk_status digest(lk_device *device, const void *arguments) {
  const auto &job = *(const lk_digest_arguments *)arguments;
  return launch_pieces(device, digest_kernel, job.pieces, job.count, job.header, job.is_post_step);
}
LK_KERNEL("digest", LK_FLOAT32, digest);

template <typename Bits> __device__ bool has_nonfinite(const lk_finite_piece &piece, const Share &share) {
  Bits mask = (Bits)lk_exponent_mask(piece.dtype), step = (Bits)lk_exponent_step(&piece), carries = 0;
#pragma unroll 8
  for (int64_t i = share.thread; i < piece.count; i += share.threads)
    carries |= (((const Bits *)piece.data)[i] & mask) + step;
  return carries >> (8 * sizeof(Bits) - 1);
}

__global__ void nonfinite_kernel(const __grid_constant__ Batch<lk_finite_piece> batch, uint32_t *found,
                                 bool raises_alarm, lk_cuda_faults faults) {
  Share share = share_of(batch);
  const lk_finite_piece piece = batch.pieces[share.piece];
  bool is_bad = piece.dtype == LK_FLOAT32   ? has_nonfinite<uint32_t>(piece, share)
                : piece.dtype == LK_FLOAT64 ? has_nonfinite<uint64_t>(piece, share)
                                            : has_nonfinite<uint16_t>(piece, share);
  /* After an earlier fault the gradients may be garbage, and that fault is the one to report. */
  if (!is_bad || (raises_alarm && faults.flags->claimed)) return;
  if (*found == 0) *found = piece.label; /* whichever thread wins names a true culprit */
  if (raises_alarm) raise_alarm(faults);
}

lk_status find_nonfinite(lk_device *device, const void *arguments) {
  const auto &job = *(const lk_finite_arguments *)arguments;
  lk_cuda_faults faults;
  LK_TRY(lk_cuda_faults_arm(device, &faults));
  return launch_pieces(device, nonfinite_kernel, job.pieces, job.count, job.found, job.raises_alarm, faults);
}
LK_KERNEL("find_nonfinite", LK_FLOAT32, find_nonfinite);

struct Inputs {
  static constexpr int capacity = 240;
  int first, count;
  lk_slot_input items[capacity];
};

__global__ void encode_kernel(const __grid_constant__ Inputs inputs, lk_encode_arguments encode) {
  int place = (int)threadIdx.x, slot = inputs.first + place;
  if (place >= inputs.count) return;
  lk_slot_input input =
      encode.inputs.captured ? ((const lk_slot_input *)encode.inputs.captured)[slot] : inputs.items[place];
  if (slot < encode.layout.slots)
    lk_encode_slot(&encode, slot, input);
  else
    lk_encode_header(&encode, input);
}

lk_status encode_digests(lk_device *device, const void *arguments) {
  const auto &encode = *(const lk_encode_arguments *)arguments;
  for (int done = 0; done < encode.inputs.count; done += Inputs::capacity) {
    Inputs inputs = {done, (int)LK_MIN(Inputs::capacity, encode.inputs.count - done), {}};
    memcpy(inputs.items, (const lk_slot_input *)encode.inputs.host + done,
           (size_t)inputs.count * sizeof(lk_slot_input));
    LK_TRY(launch(device, encode_kernel, 1, inputs, encode));
  }
  return LK_OK;
}
LK_KERNEL("encode_digests", LK_FLOAT32, encode_digests);

__global__ void compare_kernel(lk_compare_arguments compare, lk_cuda_faults faults) {
  int i = (int)thread_in_grid();
  if (i < compare.layout.ranks) lk_compare_rank(&compare, i);
  if (i < compare.layout.slots && lk_compare_slot(&compare, i) && compare.raises_alarm) raise_alarm(faults);
}

lk_status compare_digests(lk_device *device, const void *arguments) {
  const auto &compare = *(const lk_compare_arguments *)arguments;
  lk_cuda_faults faults;
  LK_TRY(lk_cuda_faults_arm(device, &faults));
  return launch(device, compare_kernel, blocks_for(LK_MAX(compare.layout.ranks, compare.layout.slots)),
                compare, faults);
}
LK_KERNEL("compare_digests", LK_FLOAT32, compare_digests);

} // namespace
} // namespace lk
