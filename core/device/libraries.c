#include "device/libraries.h"

lk_precisions lk_library_precisions;
lk_fallbacks lk_library_fallbacks[LK_LIBRARY_COUNT];
