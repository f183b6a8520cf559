/* What NCCL's kernels do: a group of calls, run as one operation of a stream. */
#pragma once

#include "mesh.hpp"

#include <memory>
#include <nccl.h>

namespace sim {

enum class Kind { all_reduce, broadcast, reduce, all_gather, reduce_scatter, send, recv };

/* What the ranks of a call must agree on. */
struct Signature {
  Kind kind;
  ncclDataType_t type;
  ncclRedOp_t op;
  int root; /* for a send or a recv, the peer */
  size_t count;
  uint64_t capture = 0; /* counts the communicator's captured calls; 0 for any other */
};

struct Request {
  Signature signature;
  const void *input;
  void *output;
};

/* The part of a communicator that its queued work shares, and that outlives an abort. */
struct Clique {
  Clique(std::string name, int members, int self)
      : size(members), rank(self), mesh(std::move(name), members, self) {}

  /* How much of each buffer the request uses on this rank. */
  size_t input_bytes(const Signature &call) const;
  size_t output_bytes(const Signature &call) const;

  int size, rank;
  Mesh mesh;
  int unfinished = 0;                 /* exchanges */
  uint64_t launched = 0, started = 0; /* exchanges */
  uint64_t captures = 0;
  std::shared_ptr<int> graph_token = std::make_shared<int>(); /* each graph's nodes hold a copy */
  bool aborted = false;
  ncclResult_t error = ncclSuccess;
  std::string complaint;
};

size_t size_of(ncclDataType_t type);

class Exchange {
public:
  Exchange(std::shared_ptr<Clique> clique, std::vector<Request> requests);
  /* As on a GPU, a dead peer or a mismatch makes this wait until the communicator is aborted. */
  bool attempt();

private:
  bool advance();
  void post(const Request &request);
  bool collect(const Request &request);
  bool hang(ncclResult_t error, const std::string &complaint);

  std::shared_ptr<Clique> clique_;
  std::vector<Request> requests_;
  uint64_t number_;
  bool posted_ = false;
  size_t collected_ = 0;
  double hung_since_ = 0;
};

} // namespace sim
