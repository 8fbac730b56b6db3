download_sources = files(
  'client.c', 'download.c', 'fetch.c', 'origin.c', 'plan.c', 'queue.c', 'reader.c',
  'upstream_origin.c', 'window.c', 'writer.c',
)
