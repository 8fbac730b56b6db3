download_sources = files(
  '../download.c', '../plan.c', '../reader.c', '../source.c', '../transfer.c', '../worker.c',
)
