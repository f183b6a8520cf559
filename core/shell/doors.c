#include "shell/doors.h"

#include "comm/hosts/bridge.h"
#include "shell/port.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static lk_door *local_door, *remote_door;
static char local_name[LK_DOOR_TEXT], remote_name[LK_DOOR_TEXT];
static bool has_token;

int lk_port_job(void) { return (int)(lk_job_is_launched() ? getppid() : getpid()); }

lk_status lk_doors_open(void) {
  const char *token = getenv(LK_TOKEN_VARIABLE);
  has_token = token && *token;
  snprintf(local_name, sizeof local_name, LK_PORT_PREFIX "/%u/%d/%d", (unsigned)getuid(), lk_port_job(),
           (int)getpid());
  lk_address address = lk_address_local(local_name);
  return lk_door_open(&address, &local_door);
}

static void open_remote_door(void) {
  lk_address address = lk_bridge_address();
  if (address.length == 0) return;
  lk_address_set_port(&address, 0);
  if (lk_door_open(&address, &remote_door) != LK_OK) return;
  snprintf(remote_name, sizeof remote_name, "%.50s %d", lk_address_describe(&address).host,
           lk_address_port(&address));
}

void lk_doors_announce(const lk_survey *survey) {
  if (has_token && !remote_door && lk_job_spans_hosts()) open_remote_door();
  const lk_shell_facts *known = &survey->ranks[lk_job_rank()].shell;
  if (strcmp(known->local_door, local_name) == 0 && strcmp(known->remote_door, remote_name) == 0) return;
  lk_shell_facts *own = &lk_activity_edit()->shell;
  memcpy(own->local_door, local_name, sizeof local_name);
  memcpy(own->remote_door, remote_name, sizeof remote_name);
  lk_activity_publish();
}

int lk_doors_watch(struct pollfd *sockets) {
  int count = lk_door_watch(local_door, sockets);
  return count + (remote_door ? lk_door_watch(remote_door, sockets + count) : 0);
}

bool lk_doors_admit(lk_wire *out) {
  if (lk_door_admit(local_door, out)) return true;
  if (!remote_door || !lk_door_admit(remote_door, out)) return false;
  lk_socket_probe_peer(out->fd);
  return true;
}

static void describe_ending(int ending, lk_text *text) {
  const char *signal = ending < 0 ? sigabbrev_np(-ending) : NULL;
  if (ending < 0)
    lk_text_add(text, "ended died: killed by signal %d (SIG%s)\n", -ending, signal ? signal : "RT");
  else if (ending > 0)
    lk_text_add(text, "ended exited with status %d\n", ending - 1);
  else
    lk_text_add(text, "ended\n");
}

void lk_doors_describe(const lk_survey *survey, lk_text *text) {
  lk_text_add(text, "%d\n", lk_job_rank());
  for (int rank = 0; rank < survey->size; rank++) {
    const lk_shell_facts *facts = &survey->ranks[rank].shell;
    bool is_local = lk_job_is_local(rank);
    const char *door = is_local ? facts->local_door : facts->remote_door;
    if (atomic_load(&lk_job()->ranks[rank].state) != LK_RANK_RUNNING)
      describe_ending(atomic_load(&lk_job()->ranks[rank].ending), text);
    else if (*door)
      lk_text_add(text, "%s %.*s\n", is_local ? "local" : "remote", LK_DOOR_TEXT - 1, door);
    else
      lk_text_add(text, "%s\n", is_local || has_token ? "unknown" : "closed");
  }
}
