#include "mesh.hpp"

#include "settings.hpp"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>
#include <utility>

namespace sim {
namespace {

struct Frame {
  uint64_t channel, bytes;
};

/* An abstract address leaves no file behind when its process is killed. */
sockaddr_un address_of(const std::string &name, int rank) {
  sockaddr_un address = {AF_UNIX, {}};
  (name + "-" + std::to_string(rank)).copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return address;
}

int new_socket() {
  int made = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  SIM_REQUIRE(made >= 0, "cannot make a socket: %s", std::strerror(errno));
  return made;
}

void close_socket(int &socket) {
  if (socket >= 0) ::close(std::exchange(socket, -1));
}

} // namespace

Mesh::Mesh(std::string name, int size, int rank)
    : name_(std::move(name)), rank_(rank), listener_(new_socket()), peers_((size_t)size) {
  sockaddr_un address = address_of(name_, rank);
  SIM_REQUIRE(bind(listener_, (sockaddr *)&address, sizeof address) == 0 && listen(listener_, size) == 0,
              "rank %d of a communicator cannot listen: %s", rank, std::strerror(errno));
}

void Mesh::dial(int peer) {
  int link = new_socket();
  sockaddr_un address = address_of(name_, peer);
  if (::connect(link, (sockaddr *)&address, sizeof address) != 0 ||
      ::send(link, &rank_, sizeof rank_, MSG_NOSIGNAL) != sizeof rank_) {
    close_socket(link);
    return;
  }
  peers_[(size_t)peer].socket = link;
  linked_++;
}

void Mesh::answer() {
  for (int link; (link = accept4(listener_, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC)) >= 0;)
    callers_.push_back(link);
  for (int &link : callers_) {
    int peer = 0;
    if (link < 0 || recv(link, &peer, sizeof peer, 0) != sizeof peer) continue;
    peers_.at((size_t)peer).socket = std::exchange(link, -1);
    linked_++;
  }
}

/* Each rank dials the lower ones. */
bool Mesh::connect() {
  if (linked_ == (int)peers_.size()) return true;
  for (int peer = 0; peer < rank_; peer++) {
    if (peers_[(size_t)peer].socket < 0) dial(peer);
  }
  answer();
  return linked_ == (int)peers_.size();
}

void Mesh::close() {
  close_socket(listener_);
  for (int &link : callers_) close_socket(link);
  for (Peer &peer : peers_) close_socket(peer.socket);
}

void Mesh::hang_up() {
  close_socket(listener_);
  for (int &link : callers_) close_socket(link);
  for (Peer &peer : peers_) {
    if (peer.socket >= 0) shutdown(peer.socket, SHUT_WR);
  }
}

bool Mesh::is_deserted() {
  pump();
  return std::all_of(peers_.begin(), peers_.end(),
                     [](const Peer &peer) { return peer.socket < 0 || peer.lost; });
}

void Mesh::post(int peer, uint64_t channel, const std::string &message) {
  Frame frame = {channel, message.size()};
  if (peer == rank_)
    inbox(peer, channel).push_back(message);
  else
    peers_[(size_t)peer].outgoing.append((const char *)&frame, sizeof frame).append(message);
}

void Mesh::Peer::send() {
  while (sent < outgoing.size()) {
    ssize_t count = ::send(socket, outgoing.data() + sent, outgoing.size() - sent, MSG_NOSIGNAL);
    if (count < 0 && errno == EAGAIN) return;
    if (count < 0) break; /* the peer has gone, which receiving will find */
    sent += (size_t)count;
  }
  outgoing.clear();
  sent = 0;
}

void Mesh::Peer::receive() {
  char buffer[1 << 16];
  ssize_t count = 0;
  while ((count = recv(socket, buffer, sizeof buffer, 0)) > 0) incoming.append(buffer, (size_t)count);
  lost = count == 0 || errno != EAGAIN;
  for (Frame frame; incoming.size() >= sizeof frame; incoming.erase(0, sizeof frame + frame.bytes)) {
    std::memcpy(&frame, incoming.data(), sizeof frame);
    if (incoming.size() < sizeof frame + frame.bytes) break;
    inboxes[frame.channel].push_back(incoming.substr(sizeof frame, frame.bytes));
  }
}

bool Mesh::pump() {
  bool flushed = true;
  for (Peer &peer : peers_) {
    if (peer.socket < 0) continue;
    peer.send();
    peer.receive();
    flushed = flushed && peer.outgoing.empty();
  }
  return flushed;
}

} // namespace sim
