/* Converts an op's arguments between their public form, in which each says its kind, and the runtime's, in
 * which the signature does. */
#pragma once

#include "api/api.h"
#include "ops/op.h"

/* Matches arguments to parameters, checks their kinds and fills in defaults. `in` borrows from `arguments`.
 */
lk_status lk_import_arguments(const lk_signature *signature, const lk_api_value *arguments, int count,
                              lk_value in[LK_MAX_PARAMETERS]);
/* The other way, with one entry for each parameter. `out` borrows from `in`. */
void lk_export_arguments(const lk_signature *signature, const lk_value *in,
                         lk_api_value out[LK_MAX_PARAMETERS]);
