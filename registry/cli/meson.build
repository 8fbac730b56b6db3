stowage = executable('stowage',
  'check.c', 'main.c', 'options.c', 'serve.c',
  'client.c',
  dependencies: [api],
  install: true,
)
