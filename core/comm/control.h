/* A rank's control thread, which answers from C state while the script is busy or blocked, and its socket to
 * the launcher, if it has one. */
#pragma once

#include "base/status.h"

enum { LK_MAX_REPORT_BYTES = 1 << 16 };
/* Inherited by a rank that is traced: a file that holds an lk_trace_log. */
enum { LK_JOB_TRACE_FD = 5 };

/* The launcher sends single bytes. */
typedef enum lk_order { LK_ORDER_ASK = 'a', LK_ORDER_EXCUSE = 'e', LK_ORDER_RESUME = 'r' } lk_order;
/* A rank sends one of these, then text, then a NUL. A second failure says more about the first. */
typedef enum lk_news { LK_NEWS_FAILURE = 'f', LK_NEWS_NOTICE = 'n', LK_NEWS_STOP = 's' } lk_news;

/* For a rank that the launcher started. The thread also ends it, and whatever it has started, if the launcher
 * dies. */
lk_status lk_control_start(int fd);
/* For any other. It may be repeated. */
lk_status lk_control_start_alone(void);

/* Prints a line or a block for the user, as the job's rather than this rank's. */
void lk_control_notice(const char *format, ...) LK_PRINTF(1, 2);
/* Tells the launcher that some rank has stopped for a prompt. */
void lk_control_ask_for_prompt(void);
/* Has the launcher end the job because of the thread's message, even if the script goes on. */
void lk_control_end_job(void);
