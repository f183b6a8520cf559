#include "comm/observer.h"

const lk_comm_observer_table *lk_comm_observer;
