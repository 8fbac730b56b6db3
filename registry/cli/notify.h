/* Tells a service manager how the server is doing, by the protocol of sd_notify(3). Without
 * NOTIFY_SOCKET these do nothing, and a failure is only logged. Threads: the main one. */
#pragma once

void notify_ready(void);
void notify_reloading(void); /* notify_ready ends it, whether the reload worked or not */
void notify_stopping(void);
