#include "backends/gloo/proof.h"

#include "net/secret.h"

#include <errno.h>
#include <string.h>
#include <sys/random.h>

/* A proof holds for one direction of one connection, so it cannot be sent back or passed on. */
static lk_proof prove(const char *secret, const lk_board *board, int prover, int verifier,
                      lk_proof challenge) {
  struct {
    lk_channel_name channel;
    int32_t prover, verifier;
    lk_proof challenge;
  } claim = {board->name, prover, verifier, challenge};
  return lk_secret_sign(secret, &claim, sizeof claim);
}

static lk_status swap(lk_mesh *mesh, int size, lk_proof *sent, lk_proof *received) {
  int64_t lengths[LK_MAX_RANKS];
  for (int member = 0; member < size; member++) lengths[member] = sizeof(lk_proof);
  return lk_mesh_all_to_all(mesh, (char *)sent, lengths, (char *)received, lengths);
}

lk_status lk_mesh_exchange_proofs(lk_mesh *mesh, const lk_board *board, const char *secret) {
  lk_proof challenges[LK_MAX_RANKS], sent[LK_MAX_RANKS], received[LK_MAX_RANKS];
  for (int member = 0; member < board->size; member++) {
    if (getrandom(&challenges[member], sizeof(lk_proof), 0) != sizeof(lk_proof))
      return LK_FAIL(LK_ERROR_COMM, "cannot draw a random challenge: %s", strerror(errno));
  }
  LK_TRY(swap(mesh, board->size, challenges, received));
  for (int member = 0; member < board->size; member++)
    sent[member] = prove(secret, board, board->index, member, received[member]);
  LK_TRY(swap(mesh, board->size, sent, received));
  for (int member = 0; member < board->size; member++) {
    if (!lk_proofs_match(received[member], prove(secret, board, member, board->index, challenges[member])))
      return LK_FAIL(LK_ERROR_COMM, "what connected to Gloo as rank %d does not have this job's secret",
                     board->ranks[member]);
  }
  return LK_OK;
}
