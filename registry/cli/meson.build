stowage = executable('stowage',
  'check.c', 'main.c', 'options.c', 'serve.c',
  'health.c', 'notify.c',
  'batch.c', 'client.c', 'ls.c', 'move.c', 'output.c', 'progress.c', 'rm.c', 'verify.c', 'warm.c',
  'doctor.c', 'node_agent.c', 'node_config.c', 'node_job.c', 'node_status.c', 'status.c',
  dependencies: [api, node],
  install: true,
)
