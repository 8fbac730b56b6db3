#include "storage/savings.h"

#include "common/metrics.h"
#include "storage/change.h"

struct savings store_savings(const struct store *store)
{
    struct savings savings = store->earlier_savings;

    savings.served += metric_value(METRIC_CACHED_BYTES_SERVED);
    savings.fetched += metric_value(METRIC_BYTES_FETCHED);
    return savings;
}

void savings_load(struct store *store)
{
    AUTO(txn_drop) struct txn txn = txn_read(store->index);
    struct savings *earlier = &store->earlier_savings;

    if (!txn_get_record(&txn, T_META, key_text(NULL, "savings"), earlier, sizeof *earlier))
        *earlier = (struct savings){ clock_wall_ms() };
    store->saved_savings = *earlier;
}

void savings_save(struct store *store)
{
    struct savings now = store_savings(store), *saved = &store->saved_savings;
    struct error ignored; /* the next save has the same figures */

    if (now.served == saved->served && now.fetched == saved->fetched)
        return;

    AUTO(change_drop) struct change change = { 0 };
    change_begin(store, &change);
    txn_put(&change.txn, T_META, key_text(NULL, "savings"), &now, sizeof now);
    if (change_commit(&change, &ignored))
        *saved = now;
}
