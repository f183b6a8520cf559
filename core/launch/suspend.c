/* Handles Ctrl-Z. Each rank has a session of its own, so the terminal stops only the launcher, which passes
 * that on. */
#include "launch/supervisor.h"

#include "base/threads.h"

#include <fcntl.h>
#include <unistd.h>

static void signal_groups(const lk_supervisor *job, int signal) {
  for (int i = 0; job->attempt && i < job->process_count; i++) {
    const lk_process *process = &job->attempt->processes[i];
    if (process->running) kill(-process->handle.pid, signal);
  }
}

/* The kernel drops a SIGTSTP where no shell could continue the process, which is right for a key that was
 * pressed. Without a terminal somebody has sent the signal, and can send SIGCONT too. */
static void stop_self(void) {
  int terminal = open("/dev/tty", O_RDONLY | O_CLOEXEC | O_NOCTTY);
  if (terminal >= 0) close(terminal);
  struct sigaction watching;
  sigaction(SIGTSTP, &(struct sigaction){.sa_handler = SIG_DFL}, &watching);
  raise(terminal >= 0 ? SIGTSTP : SIGSTOP);
  sigaction(SIGTSTP, &watching, NULL);
}

void lk_supervisor_suspend(lk_supervisor *job) {
  signal_groups(job, SIGSTOP);
  stop_self();
  uv_update_time(&job->loop);
  if (!job->attempt) return;
  atomic_store(&job->attempt->head->resumed_at, lk_clock_now());
  lk_supervisor_renew_grace(job);
  signal_groups(job, SIGCONT);
}
