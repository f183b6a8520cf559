/* The messages that a rank and its launcher exchange over the control socket. */
#pragma once

#include "base/macros.h"

#include <stdbool.h>

enum { LK_MAX_REPORT_BYTES = 1 << 16 };

/* The launcher sends orders, each of one byte. The rank's control thread reads them. */
typedef enum lk_order {
  LK_ORDER_ASK = 'a', /* Every rank is to say where it is. */
  LK_ORDER_PAUSE_TIMEOUTS = 'e',
  LK_ORDER_RESUME_TIMEOUTS = 'r'
} lk_order;

/* A rank sends one of these bytes, then a text, then a NUL. A second failure replaces the first one's text.
 */
typedef enum lk_message_kind {
  LK_MESSAGE_FAILURE = 'f',
  LK_MESSAGE_NOTICE = 'n',
  LK_MESSAGE_STOP = 's'
} lk_message_kind;

/* Sends all later messages to that socket. */
void lk_launcher_connect(int fd);
/* Prints a text for the user, with no rank prefix. Without a launcher, the text goes to standard error. */
void lk_launcher_print(const char *format, ...) LK_PRINTF(1, 2);
/* Tells the launcher that some rank has stopped for a prompt. */
void lk_launcher_request_prompt(void);
/* Returns false if no launcher got the report. */
bool lk_launcher_report_failure(const char *report);
