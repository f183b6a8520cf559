/* Each rank sends its signature and its whole input to the others, and works out its own result from theirs.
 * Nobody finishes before everybody has started, which is the most that NCCL may demand. */
#include "exchange.hpp"

#include "base/threads.h"
#include "memory.hpp"
#include "settings.hpp"
#include "tensor/convert.h"

#include <algorithm>
#include <cstring>
#include <sched.h>
#include <type_traits>

namespace sim {
namespace {

/* NCCL may never report a hang. Staying silent for this long shows that Lockstep does not depend on it. */
constexpr double silent_seconds = 10;

/* A send and its recv meet by passing one message each way. */
uint64_t channel_of(Kind kind) { return kind == Kind::send ? 1 : kind == Kind::recv ? 2 : 0; }
Kind counterpart(Kind kind) {
  return kind == Kind::send ? Kind::recv : kind == Kind::recv ? Kind::send : kind;
}
bool is_paired(Kind kind) { return counterpart(kind) != kind; }

bool agree(const Signature &ours, const Signature &theirs) {
  return theirs.kind == counterpart(ours.kind) && theirs.type == ours.type && theirs.op == ours.op &&
         theirs.count == ours.count && (is_paired(ours.kind) || theirs.root == ours.root);
}

std::vector<int> partners(const Signature &call, int size) {
  if (is_paired(call.kind)) return {call.root};
  std::vector<int> all;
  for (int rank = 0; rank < size; rank++) all.push_back(rank);
  return all;
}

template <typename T> struct Plain {
  using Stored = T;
  static T load(T value) { return value; }
  static T store(T value) { return value; }
};

template <float (*widen)(uint16_t), uint16_t (*narrow)(float)> struct Half {
  using Stored = uint16_t;
  static float load(uint16_t bits) { return widen(bits); }
  static uint16_t store(float value) { return narrow(value); }
};

/* Rounds as NCCL does: after every step, and with an average taken by scaling each input by a rounded 1
 * / n. */
template <typename Format>
void fold(const Signature &call, const std::vector<const char *> &inputs, void *output) {
  using T = decltype(Format::load(0));
  auto rounded = [](T value) { return Format::load(Format::store(value)); };
  SIM_REQUIRE(call.op != ncclAvg || !std::is_integral_v<T>, "an average of integers is not simulated");
  T scale = call.op == ncclAvg ? rounded((T)(1.0 / (double)inputs.size())) : 1;
  for (size_t i = 0; i < call.count; i++) {
    T result = 0;
    for (size_t rank = 0; rank < inputs.size(); rank++) {
      typename Format::Stored stored;
      std::memcpy(&stored, inputs[rank] + i * sizeof stored, sizeof stored);
      T value = rounded((T)(Format::load(stored) * scale));
      if (rank == 0)
        result = value;
      else if (call.op == ncclMax)
        result = std::max(result, value);
      else if (call.op == ncclMin)
        result = std::min(result, value);
      else
        result = rounded((T)(call.op == ncclProd ? result * value : result + value));
    }
    static_cast<typename Format::Stored *>(output)[i] = Format::store(result);
  }
}

void reduce(const Signature &call, const std::vector<const char *> &inputs, void *output) {
  switch (call.type) {
  case ncclUint8: return fold<Plain<uint8_t>>(call, inputs, output);
  case ncclInt32: return fold<Plain<int32_t>>(call, inputs, output);
  case ncclInt64: return fold<Plain<int64_t>>(call, inputs, output);
  case ncclFloat16: return fold<Half<lk_float16_to_float, lk_float16_from_float>>(call, inputs, output);
  case ncclBfloat16: return fold<Half<lk_bfloat16_to_float, lk_bfloat16_from_float>>(call, inputs, output);
  case ncclFloat32: return fold<Plain<float>>(call, inputs, output);
  default: return fold<Plain<double>>(call, inputs, output);
  }
}

/* `inputs` has an entry for each partner. */
void deliver(const Request &request, int rank, std::vector<const char *> inputs) {
  const Signature &call = request.signature;
  size_t bytes = call.count * size_of(call.type);
  auto *output = static_cast<char *>(request.output);
  memory::open();
  if (call.kind == Kind::broadcast) inputs = {inputs[(size_t)call.root]};
  if (call.kind == Kind::broadcast || call.kind == Kind::recv || call.kind == Kind::all_gather) {
    for (size_t part = 0; part < inputs.size(); part++)
      std::memcpy(output + part * bytes, inputs[part], bytes);
    return;
  }
  for (const char *&input : inputs) input += call.kind == Kind::reduce_scatter ? (size_t)rank * bytes : 0;
  reduce(call, inputs, output);
}

} // namespace

size_t size_of(ncclDataType_t type) {
  switch (type) {
  case ncclUint8: return 1;
  case ncclFloat16:
  case ncclBfloat16: return 2;
  case ncclInt32:
  case ncclFloat32: return 4;
  case ncclInt64:
  case ncclFloat64: return 8;
  default: die("NCCL type %d is not simulated", type);
  }
}

size_t Clique::input_bytes(const Signature &call) const {
  if (call.kind == Kind::recv || (call.kind == Kind::broadcast && rank != call.root)) return 0;
  return call.count * size_of(call.type) * (call.kind == Kind::reduce_scatter ? (size_t)size : 1);
}

size_t Clique::output_bytes(const Signature &call) const {
  if (call.kind == Kind::send || (call.kind == Kind::reduce && rank != call.root)) return 0;
  return call.count * size_of(call.type) * (call.kind == Kind::all_gather ? (size_t)size : 1);
}

Exchange::Exchange(std::shared_ptr<Clique> clique, std::vector<Request> requests)
    : clique_(std::move(clique)), requests_(std::move(requests)), number_(clique_->launched++) {
  clique_->unfinished++;
}

void Exchange::post(const Request &request) {
  const Signature &call = request.signature;
  std::string message((const char *)&call, sizeof call);
  memory::open();
  if (size_t bytes = clique_->input_bytes(call)) message.append((const char *)request.input, bytes);
  for (int peer : partners(call, clique_->size)) clique_->mesh.post(peer, channel_of(call.kind), message);
}

bool Exchange::hang(ncclResult_t error, const std::string &complaint) {
  if (hung_since_ == 0) hung_since_ = lk_clock_now();
  if (lk_clock_now() - hung_since_ < silent_seconds) return false;
  clique_->error = error;
  clique_->complaint = complaint;
  return false;
}

bool Exchange::collect(const Request &request) {
  const Signature &call = request.signature;
  Mesh &mesh = clique_->mesh;
  uint64_t channel = channel_of(counterpart(call.kind));
  std::vector<int> peers = partners(call, clique_->size);
  std::vector<const char *> inputs;
  for (int peer : peers) {
    const auto &inbox = mesh.inbox(peer, channel);
    if (inbox.empty())
      return mesh.has_lost(peer) && hang(ncclRemoteError, "rank " + std::to_string(peer) + " has gone");
    Signature theirs;
    std::memcpy(&theirs, inbox.front().data(), sizeof theirs);
    SIM_REQUIRE(!agree(call, theirs) || call.capture == theirs.capture,
                "the ranks of a collective must all launch it from the same capture, or none from any");
    if (!agree(call, theirs))
      return hang(ncclInvalidUsage, "rank " + std::to_string(peer) + " made a different call");
    inputs.push_back(inbox.front().data() + sizeof theirs);
  }
  if (clique_->output_bytes(call) > 0) deliver(request, clique_->rank, inputs);
  for (int peer : peers) mesh.inbox(peer, channel).pop_front();
  return true;
}

bool Exchange::advance() {
  SIM_REQUIRE(posted_ || number_ == clique_->started++,
              "a collective started before an earlier one of its communicator");
  for (size_t i = 0; !posted_ && i < requests_.size(); i++) post(requests_[i]);
  posted_ = true;
  bool flushed = clique_->mesh.pump();
  while (collected_ < requests_.size() && collect(requests_[collected_])) collected_++;
  return flushed && collected_ == requests_.size();
}

bool Exchange::attempt() {
  bool over = clique_->aborted || advance();
  if (over)
    clique_->unfinished--;
  else
    sched_yield(); /* the peer's "GPU" may need this core */
  return over;
}

} // namespace sim
