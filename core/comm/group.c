#include "comm/group.h"

#include "base/hash.h"
#include "base/heap.h"
#include "comm/epoch.h"
#include "comm/hosts/meeting.h"
#include "comm/progress.h"

#include <stdio.h>

static const lk_transport *transports[LK_DEVICE_TYPE_COUNT];
static lk_group *world, *_Atomic newest_group;

void lk_transport_register(const lk_transport *transport) { transports[transport->device_type] = transport; }

const lk_transport *lk_transport_for(lk_device_type type) { return transports[type]; }

int lk_group_size(const lk_group *group) { return group->size; }

int lk_group_index(const lk_group *group) { return group->index; }

int lk_group_member(const lk_group *group, int index) { return group->ranks[index]; }

int lk_group_next_number(lk_group *group) { return ++group->numbers_given; }

/* A group's region holds its collective lane, then a lane for each ordered pair. Untouched pages cost
 * nothing. */
static size_t board_bytes(int size) { return lk_whole_pages((size_t)size * sizeof(lk_board_row)); }

static size_t lane_bytes(int size) {
  const lk_transport *host = transports[LK_DEVICE_CPU];
  return board_bytes(size) + lk_whole_pages(host->shared_bytes ? host->shared_bytes(size) : 0);
}

/* Each epoch repeats the layout of the whole file, far beyond the one before. */
static const size_t epoch_bytes = (size_t)1 << 46;

static lk_status open_lane(const lk_group *group, lk_lane_name name, lk_lane **out) {
  int number = (int)name.lane, size = number ? 2 : group->size;
  size_t offset = number ? lane_bytes(group->size) + (size_t)(number - 1) * lane_bytes(2) : 0;
  void *memory = NULL;
  LK_TRY(lk_job_map(name.epoch * epoch_bytes + group->offset + offset, lane_bytes(size), &memory));
  LK_TRY(LK_NEW(*out, 1));
  lk_lane *lane = *out;
  lane->board = (lk_board){memory, group->ranks, size, group->index, name};
  lane->shared = (char *)memory + board_bytes(size);
  if (number == 0) return LK_OK;
  lane->pair[0] = group->ranks[(number - 1) / group->size];
  lane->pair[1] = group->ranks[(number - 1) % group->size];
  lane->board.ranks = lane->pair;
  lane->board.index = lane->pair[1] == lk_job_rank();
  return LK_OK;
}

lk_status lk_group_open_board(const lk_group *group, lk_lane_name name, lk_board *out) {
  LK_AUTO_FREE lk_lane *lane = NULL;
  LK_TRY(open_lane(group, name, &lane));
  *out = (lk_board){.rows = lane->board.rows, .size = lane->board.size, .name = name};
  return LK_OK;
}

/* Moves the lane to the front of the list, opening it if need be. */
static lk_status bring_forward(const lk_group *group, lk_lane **list, lk_lane_name name, bool *is_new) {
  lk_lane **place = list;
  while (*place && ((*place)->board.name.lane != name.lane || (*place)->board.name.epoch != name.epoch))
    place = &(*place)->next_in_group;
  lk_lane *lane = *place;
  *is_new = !lane;
  if (lane)
    *place = lane->next_in_group;
  else
    LK_TRY(open_lane(group, name, &lane));
  lane->next_in_group = *list;
  *list = lane;
  return LK_OK;
}

lk_status lk_group_lane(lk_group *group, lk_collective_kind kind, int peer, lk_lane **out) {
  int sender = kind == LK_SEND ? group->index : peer, receiver = kind == LK_SEND ? peer : group->index;
  int number = kind == LK_SEND || kind == LK_RECV ? 1 + sender * group->size + receiver : 0;
  lk_lane_name name = {.group = group->ordinal, .epoch = lk_job_epoch(), .lane = (uint32_t)number};
  bool is_new = false;
  LK_TRY(bring_forward(group, &group->lanes, name, &is_new));
  *out = group->lanes;
  if (is_new) {
    (*out)->is_typed = lk_job_is_typed();
    lk_progress_watch(*out);
  }
  return LK_OK;
}

const lk_board *lk_link_board(const lk_link *link) {
  const lk_link *links = link - link->device->table->type;
  return &((const lk_lane *)((const char *)links - offsetof(lk_lane, links)))->board;
}

lk_status lk_group_mirror(lk_lane_name name, const lk_board **out) {
  lk_group *group = newest_group;
  while (group && group->ordinal != name.group) group = group->next;
  *out = NULL;
  if (!group) return LK_OK;
  uint32_t lanes = (uint32_t)(1 + group->size * group->size);
  LK_REQUIRE(name.lane < lanes && name.epoch < LK_MAX_EPOCHS, "there is no such lane");
  bool is_new = false;
  LK_TRY(bring_forward(group, &group->mirrors, name, &is_new));
  *out = &group->mirrors->board;
  return LK_OK;
}

static void mark_members(const lk_group *group, bool members[LK_MAX_RANKS]) {
  for (int member = 0; member < group->size; member++) members[group->ranks[member]] = true;
}

lk_status lk_group_find(const lk_group *group, int64_t rank, const char *role, int *member) {
  for (*member = 0; *member < group->size; ++*member) {
    if (group->ranks[*member] == rank) return LK_OK;
  }
  bool members[LK_MAX_RANKS] = {0};
  char list[1024];
  lk_text text = lk_text_over(list, sizeof list);
  mark_members(group, members);
  lk_text_add_ranks(&text, members, LK_MAX_RANKS);
  return LK_FAIL(LK_ERROR_ARGUMENT, "%s %lld is not in the group, which has %s", role, (long long)rank, list);
}

static lk_status create(const bool members[LK_MAX_RANKS], lk_group **out) {
  lk_group *group = NULL;
  LK_TRY(LK_NEW(group, 1));
  group->index = -1;
  for (int rank = 0; rank < lk_job_size(); rank++) {
    if (!members[rank]) continue;
    if (rank == lk_job_rank()) group->index = group->size;
    group->ranks[group->size++] = rank;
  }
  size_t bytes = lane_bytes(group->size) + (size_t)(group->size * group->size) * lane_bytes(2);
  group->offset = lk_job_reserve(bytes);
  if (group->offset + bytes > epoch_bytes) {
    free(group);
    return LK_FAIL(LK_ERROR_MEMORY, "the job has no room for another group; make each once, and keep it");
  }
  group->next = newest_group;
  group->ordinal = group->next ? group->next->ordinal + 1 : 0;
  newest_group = *out = group;
  return LK_OK;
}

lk_status lk_group_world(lk_group **out) {
  if (!world) {
    LK_TRY(lk_job_join());
    LK_TRY(lk_job_meet(NULL, -1, -1));
    bool everyone[LK_MAX_RANKS];
    for (int rank = 0; rank < LK_MAX_RANKS; rank++) everyone[rank] = true;
    LK_TRY(create(everyone, &world));
  }
  *out = world;
  return LK_OK;
}

lk_status lk_group_new(const int64_t *ranks, int64_t count, lk_group **out) {
  lk_group *everyone = NULL;
  LK_TRY(lk_group_world(&everyone));
  LK_REQUIRE(count > 0, "a group needs at least one rank");
  bool members[LK_MAX_RANKS] = {0};
  for (int64_t i = 0; i < count; i++) {
    int rank = 0;
    LK_TRY(lk_group_find(everyone, ranks[i], "rank", &rank));
    LK_REQUIRE(!members[rank], "rank %d is listed twice", rank);
    members[rank] = true;
  }
  char list[64], purpose[96];
  lk_text text = lk_text_over(list, sizeof list);
  lk_text_add_ranks(&text, members, LK_MAX_RANKS);
  snprintf(purpose, sizeof purpose, "new_group of %s (%08x)", list,
           (unsigned)lk_hash_add(LK_HASH_START, members, sizeof members));
  LK_TRY(lk_collective(everyone, &(lk_request){.kind = LK_BARRIER, .purpose = purpose}, NULL));
  return create(members, out);
}
