#include "watchdog/fault.h"

#include "base/threads.h"
#include "job/messages.h"

#include <math.h>
#include <signal.h>

#define NAME(value, name) name,
static const char *const action_names[] = {LK_FAULT_ACTIONS(NAME)};

static lk_fault armed[LK_MAX_FAULTS]; /* The `at` of each counts down. */
static int armed_count;

lk_status lk_fault_arm(const lk_fault *fault) {
  if (fault->rank != lk_job_rank()) return LK_OK;
  LK_REQUIRE(armed_count < LK_MAX_FAULTS, "a rank can have only %d faults waiting", LK_MAX_FAULTS);
  armed[armed_count++] = *fault;
  return LK_OK;
}

static void strike(const lk_fault *fault, lk_collective_kind kind, const lk_site *site) {
  lk_launcher_print("injected fault: %s rank %d before %s at %s", action_names[fault->action], fault->rank,
                    lk_collective_name(kind), site->text);
  if (fault->action == LK_FAULT_KILL) raise(SIGKILL);
  lk_clock_sleep(fault->action == LK_FAULT_STALL ? INFINITY : fault->seconds);
}

void lk_faults_before_call(lk_collective_kind kind, const lk_site *site) {
  int kept = 0;
  for (int i = 0; i < armed_count; i++) {
    bool counts = armed[i].kind == LK_ANY_COLLECTIVE || armed[i].kind == (int)kind;
    if (counts && --armed[i].at == 0)
      strike(&armed[i], kind, site);
    else
      armed[kept++] = armed[i];
  }
  armed_count = kept;
}

void lk_faults_finish(void) {
  for (int i = 0; i < armed_count; i++) {
    lk_launcher_print("the fault that was to %s rank %d never struck: the script ended %lld call%s too soon",
                      action_names[armed[i].action], armed[i].rank, (long long)armed[i].at,
                      armed[i].at == 1 ? "" : "s");
  }
  armed_count = 0;
}
