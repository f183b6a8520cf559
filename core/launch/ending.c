/* How a job ends. The graces are short enough for a failure to end it within 2 s. */
#include "launch/supervisor.h"

enum {
  FAILURE_GRACE_MS = 700, /* the others may reach their own error or their last print */
  BLAME_GRACE_MS = 1200,  /* a rank that is blamed has yet to say what happened to it */
  TERM_GRACE_MS = 400,
  SIGNAL_GRACE_MS = 1500,
};

void lk_supervisor_signal_ranks(lk_supervisor *job, int signal) {
  job->attempt->stopping = true;
  for (int i = 0; i < job->process_count; i++) {
    const lk_process *process = &job->attempt->processes[i];
    if (process->running) kill(-process->handle.pid, signal);
  }
}

static void on_kill_deadline(uv_timer_t *timer) { lk_supervisor_signal_ranks(timer->data, SIGKILL); }

static void ask_to_stop(lk_supervisor *job, int signal, uint64_t grace_ms) {
  lk_supervisor_signal_ranks(job, signal);
  uv_timer_start(&job->deadline, on_kill_deadline, grace_ms, 0);
}

static void on_failure_deadline(uv_timer_t *timer) {
  lk_supervisor *job = timer->data;
  job->attempt->saving = false;
  ask_to_stop(job, SIGTERM, TERM_GRACE_MS);
}

/* What scripts that save on SIGTERM have asked for. */
static int longest_grace_ms(const lk_supervisor *job) {
  int longest = 0;
  for (int rank = job->first_rank; rank < job->first_rank + job->process_count; rank++)
    longest = LK_MAX(longest, atomic_load(&job->attempt->head->ranks[rank].grace_ms));
  return longest;
}

void lk_supervisor_note_signal(lk_supervisor *job, int signal) {
  bool repeated = job->received_signal != 0;
  if (!repeated) job->received_signal = signal;
  if (!job->attempt || job->attempt->running == 0) return;
  int wanted_ms = !repeated && signal == SIGTERM && !job->attempt->failures ? longest_grace_ms(job) : 0;
  job->attempt->saving = wanted_ms > 0;
  if (repeated)
    lk_supervisor_signal_ranks(job, SIGKILL);
  else
    ask_to_stop(job, signal, (uint64_t)LK_MAX(wanted_ms, SIGNAL_GRACE_MS));
}

/* A rank that has saved exits as if by SIGTERM. After any other end no checkpoint can follow. */
static bool spoils_saving(const lk_attempt *attempt, const lk_outcome *outcome) {
  return attempt->saving && (outcome->report || outcome->exit_code != 128 + SIGTERM);
}

void lk_supervisor_note_failure(lk_supervisor *job, int rank) {
  lk_attempt *attempt = job->attempt;
  lk_outcome *outcome = &attempt->outcomes[rank];
  if (outcome->failed_as || outcome->stopped) return;
  outcome->stopped = attempt->stopping && !spoils_saving(attempt, outcome);
  if (!outcome->stopped) outcome->failed_as = ++attempt->failures;
  int blamed = atomic_load(&attempt->head->ranks[rank].blames) - 1;
  outcome->blames = blamed >= 0 && blamed < job->options->ranks ? blamed : -1;
  lk_job_mark(attempt->head, rank, LK_RANK_FAILED);
  if (outcome->failed_as != 1) return;
  bool awaits_cause =
      outcome->blames >= 0 && atomic_load(&attempt->head->ranks[blamed].state) == LK_RANK_RUNNING;
  uv_timer_start(&job->deadline, on_failure_deadline, awaits_cause ? BLAME_GRACE_MS : FAILURE_GRACE_MS, 0);
}

void lk_supervisor_note_exit(lk_supervisor *job, int rank, int exit_code, int signal) {
  lk_outcome *outcome = &job->attempt->outcomes[rank];
  outcome->exit_code = exit_code;
  outcome->signal = signal;
  if (exit_code != 0 || signal != 0) {
    lk_supervisor_note_failure(job, rank);
  } else if (!outcome->report) {
    outcome->finished = true;
    lk_job_mark(job->attempt->head, rank, LK_RANK_FINISHED);
  }
  job->attempt->running--;
}
