/* Messages between the ranks of one communicator, over Unix sockets. Nothing here blocks. */
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <vector>

namespace sim {

class Mesh {
public:
  Mesh(std::string name, int size, int rank);
  ~Mesh() { close(); }
  Mesh(const Mesh &) = delete;

  /* True once every rank is linked to this one. */
  bool connect();
  void close();
  /* Sends nothing more, so that the peers find this rank lost. */
  void hang_up();
  /* True once every peer that was ever linked has hung up or died. */
  bool is_deserted();

  /* Messages of one channel from one rank arrive in order. A rank may post to itself. */
  void post(int peer, uint64_t channel, const std::string &message);
  std::deque<std::string> &inbox(int peer, uint64_t channel) { return peers_[(size_t)peer].inboxes[channel]; }
  /* Moves what the sockets will take or give. True if nothing is left to send. */
  bool pump();
  bool has_lost(int peer) const { return peers_[(size_t)peer].lost; }

private:
  struct Peer {
    int socket = -1;
    bool lost = false;
    std::string outgoing, incoming;
    size_t sent = 0;
    std::map<uint64_t, std::deque<std::string>> inboxes;

    void send();
    void receive();
  };

  void dial(int peer);
  void answer();

  std::string name_;
  int rank_, listener_, linked_ = 1;
  std::vector<Peer> peers_;
  std::vector<int> callers_; /* accepted, and yet to say their rank */
};

} // namespace sim
