/* An observer, such as a reducer, follows a running backward. */
#pragma once

#include "autograd/graph.h"

LK_BEGIN_C

/* Each function is called for all observers in turn, so that every rank issues its collectives in one
 * order. */
typedef struct lk_observer lk_observer;
typedef struct lk_observer_type {
  /* This runs once the graph is known, before any node runs. */
  lk_status (*begin)(lk_observer *observer, const lk_run *run);
  /* Returns whether the observer may start its collectives before a node that communicates only in `group`
   * has run. The answer must not change between `begin` and `end`. */
  bool (*may_overtake)(const lk_observer *observer, const struct lk_group *group);
  /* This runs as leaves become ready, but only once the observer has no blocker left, and only for the first
   * observer that has not finished. */
  lk_status (*ready)(lk_observer *observer, const lk_run *run, bool *finished);
  /* This runs if the backward fails for a reason other than a collective. After a failure here, no other is
   * called. */
  lk_status (*abandon)(lk_observer *observer, const char *reason);
  /* This always runs. It waits for what the observer has started, and may fail the backward. */
  lk_status (*finish)(lk_observer *observer);
  /* This always runs. `succeeded` says whether this rank's own nodes did. */
  lk_status (*end)(lk_observer *observer, const lk_run *run, bool succeeded);
} lk_observer_type;

struct lk_observer {
  const lk_observer_type *type;
  int64_t priority; /* the highest goes first */
  lk_run *run;      /* the backward it is following, or NULL */
  size_t blockers;  /* nodes that have yet to run, may communicate, and may not be overtaken */
  lk_observer *next;
};

/* Adds an observer. Call it from a node type's `reached`. The node must keep the observer alive. */
void lk_run_observe(lk_run *run, lk_observer *observer);
/* Returns the first of the run's observers. */
lk_observer *lk_run_observers(const lk_run *run);
bool lk_run_reaches(const lk_run *run, const lk_node *node);
/* Returns whether the node is reached and has yet to run. */
bool lk_run_awaits(const lk_run *run, const lk_node *node);
/* Returns n for the nth node to have run, or 0 if it has not. */
size_t lk_run_position(const lk_run *run, const lk_node *node);
bool lk_run_is_over(const lk_run *run);
bool lk_run_retains_graph(const lk_run *run);

LK_END_C
