#include "comm/control.h"

#include "base/threads.h"
#include "base/trace.h"
#include "comm/blame.h"
#include "comm/hosts/bridge.h"
#include "comm/job.h"
#include "comm/watch.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

enum { TICK_MS = 100 };

static int control_fd = -1;
static bool started;
static pthread_mutex_t sending = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool job_is_ending;

static void obey(lk_order order) {
  if (order == LK_ORDER_ASK) {
    lk_watch_ask();
  } else {
    lk_activity_edit()->excused = order == LK_ORDER_EXCUSE;
    lk_activity_publish();
  }
}

static void *serve(void *unused) {
  (void)unused;
  for (;; lk_watch_tick()) {
    if (poll(&(struct pollfd){.fd = control_fd, .events = POLLIN}, 1, TICK_MS) <= 0) continue;
    char orders[64];
    ssize_t count = read(control_fd, orders, sizeof orders);
    if (count == 0 || (count < 0 && errno != EINTR)) break;
    for (ssize_t i = 0; i < count; i++) obey((lk_order)orders[i]);
  }
  kill(0, SIGKILL); /* the launcher made this rank the leader of a process group */
  return NULL;
}

lk_status lk_control_start_alone(void) {
  if (!started) LK_TRY(lk_thread_start("lk-control", serve, NULL));
  started = true;
  return LK_OK;
}

static lk_status apply_settings(const lk_diagnosis_settings *settings) {
  for (int i = 0; i < settings->fault_count; i++) LK_TRY(lk_fault_arm(&settings->faults[i]));
  if (!settings->traces) return LK_OK;
  void *log = mmap(NULL, sizeof(lk_trace_log), PROT_READ | PROT_WRITE, MAP_SHARED, LK_JOB_TRACE_FD, 0);
  if (log == MAP_FAILED) return LK_FAIL(LK_ERROR_MEMORY, "cannot map the trace: %s", strerror(errno));
  close(LK_JOB_TRACE_FD);
  lk_trace = log;
  return LK_OK;
}

static void disregard(int signal) { (void)signal; }

lk_status lk_control_start(int fd) {
  control_fd = fd;
  fcntl(fd, F_SETFD, FD_CLOEXEC);
  fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) & ~O_NONBLOCK);
  /* SIGKILL would leave the rank's children behind. This only makes sure that the thread is not stopped. */
  prctl(PR_SET_PDEATHSIG, SIGCONT);
  /* Ranks have the launcher's name, so a signal that is sent to it by name reaches them too. */
  sigaction(SIGUSR1, &(struct sigaction){.sa_handler = disregard, .sa_flags = SA_RESTART}, NULL);
  LK_TRY(apply_settings(&lk_job()->settings.diagnosis));
  return lk_control_start_alone();
}

static bool send_all(const char *bytes, size_t count) {
  while (count > 0) {
    ssize_t sent = send(control_fd, bytes, count, MSG_NOSIGNAL);
    if (sent < 0 && errno == EINTR) continue;
    if (sent < 0) return false;
    bytes += sent;
    count -= (size_t)sent;
  }
  return true;
}

static bool send_message(lk_news kind, const char *text) {
  if (control_fd < 0) return false;
  pthread_mutex_lock(&sending);
  bool sent = send_all(&(char){(char)kind}, 1) && send_all(text, strnlen(text, LK_MAX_REPORT_BYTES - 2)) &&
              send_all("", 1);
  pthread_mutex_unlock(&sending);
  return sent;
}

void lk_control_notice(const char *format, ...) {
  char text[LK_ERROR_CAPACITY];
  va_list values;
  va_start(values, format);
  vsnprintf(text, sizeof text, format, values);
  va_end(values);
  if (!send_message(LK_NEWS_NOTICE, text)) dprintf(STDERR_FILENO, "lockstep: %s\n", text);
}

void lk_control_ask_for_prompt(void) { send_message(LK_NEWS_STOP, ""); }

static bool send_failure(const char *report, int blamed) {
  atomic_store(&lk_job()->ranks[lk_job_rank()].blames, blamed + 1);
  lk_bridge_report_failure(report);
  return send_message(LK_NEWS_FAILURE, report);
}

void lk_control_end_job(void) {
  if (control_fd >= 0 && !atomic_exchange(&job_is_ending, true))
    send_failure(lk_error_message(), lk_blame_find(lk_error_message()));
}

bool lk_job_report_failure(const char *report) {
  int blamed = lk_blame_find(report);
  bool reported = atomic_exchange(&job_is_ending, true);
  /* The first cause stands, so the caller must print another. */
  if (reported && blamed + 1 != atomic_load(&lk_job()->ranks[lk_job_rank()].blames)) return false;
  return send_failure(report, blamed);
}
