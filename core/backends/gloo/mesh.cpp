#include "backends/gloo/mesh.h"

#include <gloo/allgatherv.h>
#include <gloo/alltoallv.h>
#include <gloo/broadcast.h>
#include <gloo/common/error.h>
#include <gloo/common/logging.h>
#include <gloo/transport/context.h>
#include <gloo/transport/tcp/device.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <exception>
#include <stdexcept>
#include <unistd.h>

namespace {

/* The caller enforces deadlines, so Gloo's own timeout is set to one that never comes. */
constexpr std::chrono::hours forever{24 * 365};

std::atomic<const char *> fault;
std::terminate_handler displaced_handler;

[[noreturn]] void stay_failed(const std::exception &error) {
  static char reason[512];
  std::snprintf(reason, sizeof reason, "Gloo failed: %s", error.what());
  fault = reason;
  for (;;) pause();
}

/* Gloo's own thread catches nothing, and throws if a peer hangs up while it connects. */
void on_terminate() {
  try {
    if (std::current_exception()) throw;
  } catch (const gloo::EnforceNotMet &error) {
    stay_failed(error);
  } catch (const gloo::Exception &error) {
    stay_failed(error);
  } catch (...) {
    displaced_handler();
  }
  displaced_handler();
}

/* One device, and so one thread of Gloo's, serves every mesh. Nothing of Gloo's is ever destroyed, since a
 * worker may be blocked inside it when the process exits. */
const std::shared_ptr<gloo::transport::Device> &device_at(const char *host) {
  gloo::transport::tcp::attr place;
  place.hostname = host;
  static const auto *device = [&] {
    auto *created = new std::shared_ptr(gloo::transport::tcp::CreateDevice(place));
    displaced_handler = std::set_terminate(on_terminate);
    return created;
  }();
  return *device;
}

/* Gloo's own rendezvous needs a store. This context takes the addresses from the board instead. */
class Context : public gloo::Context {
public:
  Context(const char *host, int index, int members) : gloo::Context(index, members) {
    setTimeout(forever);
    device_ = device_at(host);
    transportContext_ = device_->createContext(index, members);
    transportContext_->setTimeout(forever);
    for (int member = 0; member < members; member++) {
      if (member != index) transportContext_->createPair(member);
    }
  }
};

template <typename Body> lk_status guarded(Body body) {
  try {
    body();
    return LK_OK;
  } catch (const std::exception &error) {
    return LK_FAIL(LK_ERROR_COMM, "Gloo failed: %s", error.what());
  }
}

} // namespace

struct lk_mesh {
  std::shared_ptr<gloo::Context> context;
  size_t address_length = 0;
  uint32_t calls = 0;

  template <typename Options> Options next_call() {
    Options options(context);
    options.setTag(calls++);
    return options;
  }
};

const char *lk_mesh_fault(void) { return fault; }

lk_status lk_mesh_open(const char *host, int index, int size, char *addresses, size_t capacity,
                       size_t *length, lk_mesh **out) {
  return guarded([&] {
    lk_mesh *mesh = *out = new lk_mesh{std::make_shared<Context>(host, index, size)};
    for (int member = 0; member < size; member++) {
      if (member == index) continue;
      std::vector<char> address = mesh->context->getPair(member)->address().bytes();
      mesh->address_length = address.size();
      *length = size * address.size();
      if (*length > capacity) throw std::length_error("its addresses are too long");
      std::copy(address.begin(), address.end(), addresses + member * address.size());
    }
  });
}

lk_status lk_mesh_connect(lk_mesh *mesh, int member, const char *addresses, size_t length) {
  return guarded([&] {
    size_t each = mesh->address_length;
    if (length != mesh->context->size * each) throw std::length_error("a peer has another version of it");
    const char *own = addresses + mesh->context->rank * each;
    mesh->context->getPair(member)->connect({own, own + each});
  });
}

lk_status lk_mesh_broadcast(lk_mesh *mesh, int root, char *buffer, int64_t length) {
  return guarded([&] {
    auto options = mesh->next_call<gloo::BroadcastOptions>();
    options.setRoot(root);
    options.setOutput(buffer, length);
    gloo::broadcast(options);
  });
}

lk_status lk_mesh_all_gather(lk_mesh *mesh, char *input, char *output, const int64_t *lengths) {
  return guarded([&] {
    auto options = mesh->next_call<gloo::AllgathervOptions>();
    options.setInput(input, lengths[mesh->context->rank]);
    options.setOutput(output, {lengths, lengths + mesh->context->size});
    gloo::allgatherv(options);
  });
}

lk_status lk_mesh_all_to_all(lk_mesh *mesh, char *input, const int64_t *sent, char *output,
                             const int64_t *received) {
  return guarded([&] {
    auto options = mesh->next_call<gloo::AlltoallvOptions>();
    options.setInput(input, {sent, sent + mesh->context->size});
    options.setOutput(output, {received, received + mesh->context->size});
    gloo::alltoallv(options);
  });
}
