/* registry:2's variables for client certificates. */
#pragma once

#include "registry/config/reader.h"

/* Turns them into keys of `tls`. Call it once the other variables have been applied. */
bool client_cas_apply_variables(struct config_reader *reader);
