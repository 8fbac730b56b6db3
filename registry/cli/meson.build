stowage = executable('stowage',
  'check.c', 'main.c', 'options.c', 'serve.c',
  dependencies: [api],
  install: true,
)
