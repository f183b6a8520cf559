#include "comm/group.h"

#include "base/heap.h"
#include "comm/generation.h"
#include "comm/progress.h"

static lk_group *_Atomic newest_group;

int lk_group_size(const lk_group *group) { return group->size; }

int lk_group_index(const lk_group *group) { return group->index; }

int lk_group_member(const lk_group *group, int index) { return group->ranks[index]; }

bool lk_group_includes(const lk_group *whole, const lk_group *part) {
  int found = 0; /* Both lists are in rising order. */
  for (int member = 0; member < whole->size && found < part->size; member++)
    found += whole->ranks[member] == part->ranks[found];
  return found == part->size;
}

bool lk_group_is_included(const lk_group *group) {
  for (const lk_group *other = newest_group; other; other = other->next) {
    if (other != group && lk_group_includes(other, group)) return true;
  }
  return false;
}

int lk_group_next_number(lk_group *group) { return ++group->numbers_given; }

void lk_group_verify_series(lk_group *group) { group->verifies_series = true; }

/* A group's region holds its collective channel, then a channel for each ordered pair. Untouched pages cost
 * nothing. */
static size_t board_bytes(int size) { return lk_whole_pages((size_t)size * sizeof(lk_board_row)); }

static size_t channel_bytes(int size) {
  const lk_transport *host = lk_transport_for(LK_DEVICE_CPU);
  return board_bytes(size) + lk_whole_pages(host->shared_bytes ? host->shared_bytes(size) : 0);
}

/* Each generation repeats the layout of the whole job memory, at this distance from the one before. */
static const size_t generation_bytes = (size_t)1 << 46;

static lk_status open_channel(const lk_group *group, lk_channel_name name, lk_channel **out) {
  int number = (int)name.channel, size = number ? 2 : group->size;
  size_t offset = number ? channel_bytes(group->size) + (size_t)(number - 1) * channel_bytes(2) : 0;
  void *memory = NULL;
  LK_TRY(
      lk_job_map(name.generation * generation_bytes + group->offset + offset, channel_bytes(size), &memory));
  LK_TRY(LK_NEW(*out, 1));
  lk_channel *channel = *out;
  channel->board = (lk_board){memory, group->ranks, size, group->index, name};
  channel->shared = (char *)memory + board_bytes(size);
  if (number == 0) return LK_OK;
  channel->pair[0] = group->ranks[(number - 1) / group->size];
  channel->pair[1] = group->ranks[(number - 1) % group->size];
  channel->board.ranks = channel->pair;
  channel->board.index = channel->pair[1] == lk_job_rank();
  return LK_OK;
}

lk_status lk_group_open_board(const lk_group *group, lk_channel_name name, lk_board *out) {
  LK_AUTO_FREE lk_channel *channel = NULL;
  LK_TRY(open_channel(group, name, &channel));
  *out = (lk_board){.rows = channel->board.rows, .size = channel->board.size, .name = name};
  return LK_OK;
}

/* Moves the channel to the front of the list, opening it if need be. */
static lk_status bring_forward(const lk_group *group, lk_channel **list, lk_channel_name name, bool *is_new) {
  lk_channel **place = list;
  while (*place &&
         ((*place)->board.name.channel != name.channel || (*place)->board.name.generation != name.generation))
    place = &(*place)->next_in_group;
  lk_channel *channel = *place;
  *is_new = !channel;
  if (channel)
    *place = channel->next_in_group;
  else
    LK_TRY(open_channel(group, name, &channel));
  channel->next_in_group = *list;
  *list = channel;
  return LK_OK;
}

lk_status lk_group_channel(lk_group *group, lk_collective_kind kind, int peer, lk_channel **out) {
  int sender = kind == LK_SEND ? group->index : peer, receiver = kind == LK_SEND ? peer : group->index;
  int number = kind == LK_SEND || kind == LK_RECV ? 1 + sender * group->size + receiver : 0;
  lk_channel_name name = {
      .group = group->ordinal, .generation = lk_generation(), .channel = (uint32_t)number};
  bool is_new = false;
  LK_TRY(bring_forward(group, &group->channels, name, &is_new));
  *out = group->channels;
  if (is_new) {
    (*out)->is_typed = lk_generation_is_typed();
    lk_progress_watch(*out);
  }
  return LK_OK;
}

const lk_board *lk_communicator_board(const lk_communicator *communicator) {
  const lk_communicator *communicators = communicator - communicator->device->table->type;
  return &((const lk_channel *)((const char *)communicators - offsetof(lk_channel, communicators)))->board;
}

lk_status lk_group_mirror(lk_channel_name name, const lk_board **out) {
  lk_group *group = newest_group;
  while (group && group->ordinal != name.group) group = group->next;
  *out = NULL;
  if (!group) return LK_OK;
  uint32_t channels = (uint32_t)(1 + group->size * group->size);
  LK_REQUIRE(name.channel < channels && name.generation < LK_MAX_GENERATIONS, "there is no such channel");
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

lk_status lk_group_create(const bool members[LK_MAX_RANKS], lk_group **out) {
  lk_group *group = NULL;
  LK_TRY(LK_NEW(group, 1));
  group->index = -1;
  for (int rank = 0; rank < lk_job_size(); rank++) {
    if (!members[rank]) continue;
    if (rank == lk_job_rank()) group->index = group->size;
    group->ranks[group->size++] = rank;
  }
  size_t bytes = channel_bytes(group->size) + (size_t)(group->size * group->size) * channel_bytes(2);
  group->offset = lk_job_reserve(bytes);
  if (group->offset + bytes > generation_bytes) {
    free(group);
    return LK_FAIL(LK_ERROR_MEMORY, "the job has no room for another group; make each once, and keep it");
  }
  group->next = newest_group;
  group->ordinal = group->next ? group->next->ordinal + 1 : 0;
  newest_group = *out = group;
  return LK_OK;
}
