#include "net/door.h"

#include "base/heap.h"
#include "base/threads.h"

#include <errno.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

/* The door sends a challenge, the visitor an answer with its own, and the door its verdict. The numbers are
 * unlike anything that another protocol starts with. */
enum { CHALLENGE = 0x4c4b4431, ANSWER, WELCOME, REFUSAL };
enum { MAX_VISITORS = LK_DOOR_SOCKETS - 1 };

static const double patience_seconds = 10, longest_pause_seconds = 0.2;

typedef struct answer {
  lk_proof proof, challenge;
} answer;

typedef struct visitor {
  lk_wire wire;
  lk_proof challenge;
  double since;
} visitor;

struct lk_door {
  int listener, count;
  char *token; /* a copy, since the environment is not safe to read from the door's thread */
  visitor visitors[MAX_VISITORS]; /* oldest first */
};

static atomic_int refusals;

int lk_door_refusals(void) { return atomic_load(&refusals); }

static bool draw(lk_proof *challenge) {
  return getrandom(challenge, sizeof *challenge, 0) == sizeof *challenge;
}

/* The type of the frame is signed too, so that the door's proof cannot be passed off as a visitor's. */
static lk_proof prove(const char *token, uint32_t type, const lk_proof *challenge) {
  struct {
    uint32_t type;
    lk_proof challenge;
  } claim = {type, *challenge};
  return lk_secret_sign(token, &claim, sizeof claim);
}

static bool proves(const char *token, uint32_t type, const lk_proof *challenge, const lk_proof *proof) {
  return lk_proofs_match(prove(token, type, challenge), *proof);
}

lk_status lk_door_open(lk_address *address, lk_door **out) {
  LK_AUTO_FREE lk_door *door = NULL;
  LK_TRY(LK_NEW(door, 1));
  LK_TRY(lk_secret_for(address, &door->token));
  door->listener = lk_socket_listen(address);
  if (door->listener < 0) {
    int error = errno;
    free(door->token);
    if (error == EADDRINUSE && !lk_address_is_local(address)) {
      return LK_FAIL(LK_ERROR_COMM,
                     "port %d is busy (already in use by another program, another job or a duplicate rank 0)",
                     lk_address_port(address));
    }
    return LK_FAIL(LK_ERROR_COMM, "cannot listen on %s: %s", lk_address_describe(address).whole,
                   strerror(error));
  }
  *address = lk_address_of_socket(door->listener);
  *out = door;
  door = NULL;
  return LK_OK;
}

static lk_wire take_visitor(lk_door *door, int index) {
  lk_wire wire = door->visitors[index].wire;
  door->count--;
  memmove(&door->visitors[index], &door->visitors[index + 1],
          (size_t)(door->count - index) * sizeof(visitor));
  return wire;
}

static void turn_away(lk_door *door, int index) {
  lk_wire wire = take_visitor(door, index);
  lk_wire_close(&wire);
}

void lk_door_close(lk_door *door) {
  if (!door) return;
  while (door->count > 0) turn_away(door, 0);
  close(door->listener);
  free(door->token);
  free(door);
}

int lk_door_watch(const lk_door *door, struct pollfd *sockets) {
  for (int i = 0; i < door->count; i++) sockets[i] = (struct pollfd){door->visitors[i].wire.fd, POLLIN};
  sockets[door->count] = (struct pollfd){door->listener, POLLIN};
  return door->count + 1;
}

/* A crowd pushes out whoever has been silent for longest. If that was a rank, it knocks again. */
static void greet_newcomer(lk_door *door) {
  visitor newcomer = {{.fd = lk_socket_accept(door->listener), .limit = sizeof(answer)},
                      .since = lk_clock_now()};
  if (newcomer.wire.fd < 0) {
    if (errno == EMFILE && door->count > 0) turn_away(door, 0);
    return;
  }
  if (door->count == MAX_VISITORS) turn_away(door, 0);
  if (!draw(&newcomer.challenge)) newcomer.wire.error = errno;
  lk_wire_send(&newcomer.wire, CHALLENGE, LK_BYTES_OF(newcomer.challenge));
  door->visitors[door->count++] = newcomer;
}

static bool judge(const lk_door *door, visitor *guest, const lk_frame *frame) {
  answer given;
  bool right = frame->type == ANSWER && lk_bytes_read(frame->body, &given, sizeof given) &&
               proves(door->token, ANSWER, &guest->challenge, &given.proof);
  lk_proof proof = right ? prove(door->token, WELCOME, &given.challenge) : (lk_proof){0};
  if (!right && frame->type == ANSWER) atomic_fetch_add(&refusals, 1);
  lk_wire_drop(&guest->wire, frame);
  lk_wire_send(&guest->wire, right ? WELCOME : REFUSAL, LK_BYTES_OF(proof));
  return right;
}

bool lk_door_admit(lk_door *door, lk_wire *out) {
  greet_newcomer(door);
  for (int i = door->count - 1; i >= 0; i--) {
    visitor *guest = &door->visitors[i];
    lk_frame frame;
    bool answered = lk_wire_peek(&guest->wire, &frame);
    if (answered && judge(door, guest, &frame)) {
      *out = take_visitor(door, i);
      return true;
    }
    if (answered || guest->wire.error || lk_clock_now() > guest->since + patience_seconds) turn_away(door, i);
  }
  return false;
}

typedef enum reception { ADMITTED, UNREACHED, STRANGER, REFUSED } reception;

static reception introduce(lk_wire *wire, const char *token, double deadline) {
  lk_frame frame;
  lk_proof challenge, proof;
  answer own;
  if (!lk_wire_receive(wire, deadline, &frame)) return wire->error == EPIPE ? UNREACHED : STRANGER;
  if (frame.type != CHALLENGE || !lk_bytes_read(frame.body, &challenge, sizeof challenge)) return STRANGER;
  if (!draw(&own.challenge)) {
    wire->error = errno;
    return UNREACHED;
  }
  own.proof = prove(token, ANSWER, &challenge);
  lk_wire_send(wire, ANSWER, LK_BYTES_OF(own));
  if (!lk_wire_receive(wire, deadline, &frame)) return UNREACHED;
  bool welcome = frame.type == WELCOME && lk_bytes_read(frame.body, &proof, sizeof proof);
  return welcome && proves(token, WELCOME, &own.challenge, &proof) ? ADMITTED : REFUSED;
}

lk_status lk_door_knock(const lk_address *address, double deadline, bool may_open_later, lk_wire *out) {
  lk_address_text place = lk_address_describe(address);
  LK_AUTO_FREE char *token = NULL;
  *out = LK_NO_WIRE;
  LK_TRY(lk_secret_for(address, &token));
  for (int64_t attempt = 0;; attempt++) {
    double limit = LK_MIN(LK_MAX(deadline, lk_clock_now() + 1), lk_clock_now() + patience_seconds);
    *out = (lk_wire){.fd = lk_socket_connect(address, limit), .limit = sizeof(lk_proof)};
    if (out->fd < 0) out->error = errno;
    reception result = out->error ? UNREACHED : introduce(out, token, limit);
    if (result == ADMITTED) return LK_OK;
    lk_wire failed = {.error = out->error};
    lk_wire_close(out);
    if (result == REFUSED) {
      lk_error_set("%s has another " LK_TOKEN_VARIABLE "; every rank needs the same token", place.whole);
      lk_secret_advise(address);
      return LK_ERROR_COMM;
    }
    if (result == STRANGER)
      return LK_FAIL(LK_ERROR_COMM, "%s is busy: what listens there does not answer as Lockstep",
                     place.whole);
    bool hopeless = failed.error == EACCES || (failed.error == ECONNREFUSED && !may_open_later);
    if (hopeless || lk_clock_now() > deadline) {
      return LK_FAIL(LK_ERROR_COMM, "%scannot reach %s: %s", hopeless ? "" : "timeout: ", place.whole,
                     lk_wire_problem(&failed));
    }
    lk_clock_back_off(attempt, longest_pause_seconds);
  }
}
