#include "comm/transport.h"

static const lk_transport *transports[LK_DEVICE_TYPE_COUNT];

void lk_transport_register(const lk_transport *transport) { transports[transport->device_type] = transport; }

const lk_transport *lk_transport_for(lk_device_type type) { return transports[type]; }
