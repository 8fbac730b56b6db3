/* Brings an index of an older format up to INDEX_FORMAT.
 *
 * All steps run in the one transaction that also adds the new tables and sets the version, and they
 * change no file. So a kill at any point leaves either the old format, untouched, or the new. */
#pragma once

#include "storage/index.h"

index_migration migrate;
