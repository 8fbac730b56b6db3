/* The files in tmp/ of downloads and uploads that can be resumed after a failure or a restart.
 *
 * A partial file is named by the hash of its key. While no blob writer has it open it is "parked":
 * it counts against max_size until it is resumed, expires or is deleted to free space. */
#pragma once

#include "storage/accounting.h"

#define WRITER_NAME_SIZE 33 /* 16 bytes in hex */
#define UPLOAD_INITIAL 'u'  /* replaces the first hex digit in the name of an upload */
#define PART_SUFFIX ".part"
#define MARK_SUFFIX ".mark"

/* The file NAME.mark, which says how much of NAME.part is valid. What was written survives a crash
 * of the process, but only what was synced survives a crash of the machine. */
struct progress_mark {
    uint64_t written, synced;
    char boot_id[40];
};

struct partial_file {
    bool open, parked;
    uint64_t held, synced;
    int64_t parked_at;
};

void read_boot_id(struct progress_mark *mark);
uint64_t resumable_charge(uint64_t size);                       /* of a partial file and its mark */
uint64_t partial_file_charge(const struct partial_file *entry); /* 0 unless it is parked */

/* Marks a name as open and gives its previous state. False if it stays open for `max_wait`. */
bool partial_file_claim(struct store *store, const char *name, int64_t max_wait,
                        struct partial_file *out);
/* Ends a claim that had `charge` reserved. With a `mark`, the file is parked. */
void partial_file_release(struct store *store, const char *name, uint64_t charge,
                          const struct progress_mark *mark);
void partial_file_remove(struct store *store, const char *name);

enum parked_kind { PARKED_DOWNLOADS, PARKED_UPLOADS };

/* Registers a partial file that was found in tmp/ at startup. False if it cannot be resumed. */
bool partial_files_adopt(struct store *store, const char *name);
/* Deletes the oldest that has been parked for `idle`, if there is one. */
bool partial_files_discard_parked(struct store *store, enum parked_kind kind, int64_t idle);
uint64_t partial_files_parked_charge(struct store *store, enum parked_kind kind);
